// A thread's k nearest points so far. Equal distances go by position, so the order of discovery never shows.
#include "neighbors/distance.cuh"

struct __align__(2 * sizeof(real)) Neighbor {
  real distance;
  int position;

  __device__ __forceinline__ bool before(const Neighbor& other) const {
    if (sizeof(real) == 4) return key() < other.key();
    return (distance < other.distance) | ((distance == other.distance) & (position < other.position));
  }
  __device__ __forceinline__ long long key() const {
    return (long long)__float_as_uint(distance) << 32 | unsigned(position);
  }
};

// Sorted, in registers. The first CAPACITY - k slots hold entries that nothing comes before.
template <int CAPACITY> struct SortedList {
  Neighbor slots[CAPACITY];
  real* distances;
  int* positions;
  int unused;

  __device__ __forceinline__ void open(real* own_distances, int* own_positions, int k) {
    distances = own_distances, positions = own_positions, unused = CAPACITY - k;
    #pragma unroll
    for (int i = 0; i < CAPACITY; i++) slots[i] = {i < unused ? real(0) : FARTHEST, 0};
  }
  __device__ __forceinline__ real bound() const { return slots[CAPACITY - 1].distance; }
  __device__ __forceinline__ void offer(Neighbor offered) {
    bool displaces = offered.before(slots[CAPACITY - 1]);
    #pragma unroll
    for (int i = CAPACITY - 1; i > 0; i--) {
      bool displaces_previous = offered.before(slots[i - 1]);
      if (displaces) slots[i] = displaces_previous ? slots[i - 1] : offered;
      displaces = displaces_previous;
    }
    if (displaces) slots[0] = offered;
  }
  __device__ __forceinline__ void close() {
    #pragma unroll
    for (int i = 0; i < CAPACITY; i++)
      if (i >= unused) distances[i - unused] = slots[i].distance, positions[i - unused] = slots[i].position;
  }
};

// A max-heap in the thread's own row of the output, for any k.
struct HeapList {
  Neighbor worst;
  real* distances;
  int* positions;
  int size;

  __device__ __forceinline__ void open(real* own_distances, int* own_positions, int k) {
    distances = own_distances, positions = own_positions, size = k, worst = {FARTHEST, 0};
    for (int i = 0; i < k; i++) set(i, worst);
  }
  __device__ __forceinline__ real bound() const { return worst.distance; }
  __device__ __forceinline__ void offer(Neighbor offered) {
    if (offered.before(worst)) replace_worst(offered);
  }
  __device__ __forceinline__ void close() {
    while (--size > 0) {
      Neighbor last = get(size);
      set(size, worst);
      replace_worst(last);
    }
  }

  __device__ __forceinline__ Neighbor get(int slot) const { return {distances[slot], positions[slot]}; }
  __device__ __forceinline__ void set(int slot, Neighbor entry) {
    distances[slot] = entry.distance, positions[slot] = entry.position;
  }
  __device__ __forceinline__ void replace_worst(Neighbor entry) {
    int slot = 0;
    worst = entry;
    for (int child = 1; child < size; child = 2 * slot + 1) {
      Neighbor larger = get(child), sibling = get(min(child + 1, size - 1));
      if (larger.before(sibling)) larger = sibling, child++;
      if (!entry.before(larger)) break;
      if (!slot) worst = larger;
      set(slot, larger), slot = child;
    }
    set(slot, entry);
  }
};
