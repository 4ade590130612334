// A 64-bit hash of each row's 32-bit words. Each thread handles one row.

extern "C" __global__ void hash_rows(
    int count, const unsigned* __restrict__ words, int width, unsigned long long salt,
    unsigned long long* __restrict__ hashes) {
  long long row = (long long)blockIdx.x * blockDim.x + threadIdx.x;
  if (row >= count) return;
  unsigned long long hash = salt;
  for (int i = 0; i < width; i++) {
    hash = (hash ^ words[row * width + i]) * 0x9E3779B97F4A7C15ull;
    hash ^= hash >> 29;
  }
  hashes[row] = hash;
}
