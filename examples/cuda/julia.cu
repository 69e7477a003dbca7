// Waits for a reader, and publishes a moving Julia set: 300 frames of 720x1280x3 uint8.
//
//   nvcc julia.cu -o julia $(framelane config --cflags --libs)
//   ./julia fractal                renders into the slots of a GPU lane
//   ./julia ivshmem:/dev/shm/vm1   renders into a buffer of its own, and sends that by DMA
#include <framelane.h>

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>

constexpr int kFrames = 300, kHeight = 720, kWidth = 1280, kMaxSteps = 128;

__global__ void julia(uchar3* pixels, float2 c) {
  const int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
  if (x >= kWidth || y >= kHeight) return;
  const float scale = 2.4f / kHeight;
  float2 z = {(x - kWidth / 2) * scale, (y - kHeight / 2) * scale};
  int steps = 0;
  for (; steps < kMaxSteps && z.x * z.x + z.y * z.y < 4; ++steps) {
    z = {z.x * z.x - z.y * z.y + c.x, 2 * z.x * z.y + c.y};
  }
  pixels[y * kWidth + x] = make_uchar3(min(2 * steps, 255), min(4 * steps, 255), 255 - steps);
}

// A writer that exits without closing gives its readers FL_PEER_DIED.
[[noreturn]] void die(const char* cause) {
  std::fprintf(stderr, "%s\n", cause);
  std::exit(1);
}
void check(fl_status status) {
  if (status != FL_OK) die(fl_last_error());
}
void check(cudaError_t status) {
  if (status != cudaSuccess) die(cudaGetErrorString(status));
}

void render(void* pixels, int frame, cudaStream_t stream) {
  const float angle = 6.2831853f * frame / kFrames;
  const dim3 block(16, 16), grid((kWidth + 15) / 16, (kHeight + 15) / 16);
  const float2 c = {0.7885f * std::cos(angle), 0.7885f * std::sin(angle)};
  julia<<<grid, block, 0, stream>>>(static_cast<uchar3*>(pixels), c);
  check(cudaGetLastError());
}

int main(int argc, char** argv) {
  if (argc != 2) {
    std::fprintf(stderr, "usage: %s LANE\n", argv[0]);
    return 2;
  }
  const bool is_ivshmem = std::strncmp(argv[1], "ivshmem:", 8) == 0;
  cudaStream_t stream;
  check(cudaStreamCreate(&stream));

  int64_t shape[] = {kHeight, kWidth, 3};
  fl_array image = {nullptr, {nullptr, {kDLCUDA, 0}, 3, {kDLUInt, 8, 1}, shape, nullptr, 0}};
  if (is_ivshmem) check(cudaMalloc(&image.tensor.data, kHeight * kWidth * sizeof(uchar3)));

  fl_writer_options options = FL_WRITER_OPTIONS_INIT;
  options.device = is_ivshmem ? "cpu" : "cuda";
  fl_writer* writer;
  check(fl_writer_open(argv[1], &options, &writer));
  check(fl_writer_wait_for_readers(writer, 1, FL_FOREVER));

  // The loop never synchronizes. Readers see each frame once the stream has finished it.
  fl_publish_options on_stream = FL_PUBLISH_OPTIONS_INIT;
  on_stream.stream = stream;
  for (int frame = 0; frame < kFrames; ++frame) {
    if (is_ivshmem) {
      render(image.tensor.data, frame, stream);
      check(fl_writer_write(writer, &image, 1, &on_stream, FL_FOREVER, nullptr));
    } else {
      fl_draft* draft;
      check(fl_writer_loan(writer, &image, 1, FL_FOREVER, &draft));
      render(fl_draft_array(draft, 0)->tensor.data, frame, stream);
      check(fl_draft_publish(draft, &on_stream, nullptr));
    }
  }
  fl_writer_close(writer);
  check(cudaFree(image.tensor.data));
  check(cudaStreamDestroy(stream));
}
