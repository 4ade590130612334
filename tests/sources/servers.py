"""An S3 server on loopback, behind a layer that makes chosen requests fail."""

import logging
import socket
import threading
from contextlib import contextmanager

import pytest

moto = pytest.importorskip("moto.server")
serving = pytest.importorskip("werkzeug.serving")

SECRET = "very-secret"
# The client's retries would make each failure take seconds.
NO_RETRIES = {"config_kwargs": {"retries": {"total_max_attempts": 1}}}


class FaultyS3:
    """`fault(method, url)` returns None to serve a request, an HTTP status, "drop", or "lose the reply"."""

    def __init__(self):
        self._s3 = moto.create_backend_app("s3")
        self.fault, self.url = lambda method, url: None, None

    @property
    def options(self):
        return {"endpoint_url": self.url, "key": "key", "secret": SECRET}

    def __call__(self, environ, start_response):
        fault = self.fault(environ["REQUEST_METHOD"], environ["RAW_URI"])
        if fault is None:
            return self._s3(environ, start_response)
        if fault == "drop":
            environ["werkzeug.socket"].shutdown(socket.SHUT_RDWR)
            raise ConnectionResetError
        if fault == "lose the reply":
            list(self._s3(environ, lambda *reply: None))
        status, code = (403, "AccessDenied") if fault == 403 else (500, "InternalError")
        start_response(f"{status} {code}", [])
        body = f"<Error><Code>{code}</Code><Message>{code}</Message></Error>"
        return [] if environ["REQUEST_METHOD"] == "HEAD" else [body.encode()]


@contextmanager
def running_s3():
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    s3 = FaultyS3()
    server = serving.make_server("127.0.0.1", 0, s3, threaded=True)
    s3.url = f"http://127.0.0.1:{server.port}"
    threading.Thread(target=server.serve_forever, daemon=True).start()
    with pytest.MonkeyPatch.context() as patch:
        # Whatever options a test passes, the client reaches only this server and uses only these dummy keys.
        patch.setenv("AWS_ENDPOINT_URL", s3.url)
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_ACCESS_KEY_ID", "key")
        patch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
        patch.setenv("no_proxy", "127.0.0.1")
        yield s3
    server.shutdown()
