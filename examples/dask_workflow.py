"""Scoring on a Dask cluster: as one lazy step of your own pipeline, and as a whole job with its report."""

from pathlib import Path

import dask.dataframe as dd
from distributed import Client, LocalCluster

import gpuanom
from gpuanom.cli.demo_data import write_readings

if __name__ == "__main__":  # worker processes import this file
    write_readings(Path("readings"), 200_000)

    # On a machine with GPUs, use dask_cuda.LocalCUDACluster. Nothing else changes.
    with LocalCluster(n_workers=2, dashboard_address=None, host="127.0.0.1") as cluster, Client(cluster) as client:
        model = gpuanom.fit("readings", client=client)

        ddf = dd.read_parquet("readings")
        ddf.assign(score=model.anomaly_score(ddf)).to_parquet("readings-scored", overwrite=True)
        flagged = (dd.read_parquet("readings-scored")["score"] > model.threshold).sum().compute()
        print(f"The pipeline flagged {flagged} rows.")

        result = gpuanom.score("readings", "readings-job", model=model, client=client, overwrite=True)
        print(f"The job flagged {result.flagged} rows. Open readings-job/report.html.")
        for row in result.top.slice(0, 3).to_pylist():
            print(f"{row['rank']}. {row['reasons']}")
