// Runs the CUDA source on host threads: a thread for each of a block's, with a real barrier, and one block at a time.
//
//   main BLOCKS SHARED_BYTES UPDATES TABLE MEMORY JOBS RATES HISTORY    (the last five are files, changed in place)

#include <pthread.h>

#include <algorithm>
#include <cassert>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <vector>

struct Index {
    unsigned x;
};
static thread_local Index threadIdx;
static Index blockIdx;
// Two barriers take turns. With one, a thread that wakes late is ordered after those already at the next wait, and the
// thread sanitiser misses their races.
static pthread_barrier_t barriers[2];
static thread_local unsigned waits;
static char* dynamic_shared;

#define __global__
#define __device__ inline
#define __noinline__
#define __shared__ static
#define __launch_bounds__(...)
#define __syncthreads() pthread_barrier_wait(&barriers[waits++ % 2])
#define DYNAMIC_SHARED(name) char* name = dynamic_shared
#define CHECK(condition) assert(condition)  // a sanitiser sees only the ends of the whole buffer
using std::isfinite;

#include SOURCE

int main(int, char** arguments) {
    const int blocks = atoi(arguments[1]), shared_bytes = atoi(arguments[2]), updates = atoi(arguments[3]);
    std::vector<char> buffers[5];
    for (int at = 0; at < 5; at++) {
        FILE* file = fopen(arguments[4 + at], "rb");
        fseek(file, 0, SEEK_END), buffers[at].resize(ftell(file)), rewind(file);
        fread(buffers[at].data(), 1, buffers[at].size(), file), fclose(file);
    }
    for (pthread_barrier_t& barrier : barriers) pthread_barrier_init(&barrier, nullptr, THREADS);
    for (blockIdx.x = 0; blockIdx.x < (unsigned)blocks; blockIdx.x++) {
        std::vector<char> shared(shared_bytes, -1);  // NaN, since a GPU does not clear it either
        dynamic_shared = shared.data();
        std::vector<std::thread> threads;
        for (unsigned thread = 0; thread < THREADS; thread++)
            threads.emplace_back([&, thread] {
                threadIdx.x = thread;
                run_updates((Agent*)buffers[0].data(), buffers[1].data(), (Job*)buffers[2].data(),
                            (float*)buffers[3].data(), (float*)buffers[4].data(), updates);
            });
        for (std::thread& thread : threads) thread.join();
    }
    for (int at = 0; at < 5; at++) {
        FILE* file = fopen(arguments[4 + at], "wb");
        fwrite(buffers[at].data(), 1, buffers[at].size(), file), fclose(file);
    }
}
