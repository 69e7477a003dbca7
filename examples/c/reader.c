/* Prints one line for each frame of a lane, until its end.
 *
 *   cc reader.c -o reader $(framelane config --cflags --libs)
 *   ./reader cam
 */
#include <framelane.h>
#include <inttypes.h>
#include <stdio.h>

static void print_array(const fl_array* array) {
  const DLTensor* tensor = &array->tensor;
  int64_t count = 1;
  printf(" %s[", array->name ? array->name : "");
  for (int axis = 0; axis < tensor->ndim; ++axis) {
    printf("%s%" PRId64, axis ? "x" : "", tensor->shape[axis]);
    count *= tensor->shape[axis];
  }
  printf("]");
  if (tensor->device.device_type == kDLCUDA) {
    printf(" on cuda:%d", tensor->device.device_id);
  } else if (count > 0) {
    printf(" first byte %d", *(const uint8_t*)tensor->data);
  }
}

int main(int argc, char** argv) {
  if (argc != 2) {
    fprintf(stderr, "usage: %s LANE\n", argv[0]);
    return 2;
  }
  fl_reader* reader;
  fl_frame* frame;
  fl_status status = fl_reader_open(argv[1], NULL, &reader);
  while (status == FL_OK && (status = fl_reader_read(reader, FL_FOREVER, &frame)) == FL_OK) {
    const fl_frame_info* info = fl_frame_get_info(frame);
    printf("frame %" PRIu64 ":", info->seq);
    for (size_t i = 0; i < info->array_count; ++i) print_array(fl_frame_array(frame, i));
    printf("\n");
    fflush(stdout);
    fl_frame_release(frame, NULL);
  }
  if (status != FL_END_OF_STREAM) fprintf(stderr, "%s\n", fl_last_error());
  fl_reader_close(reader);
  return status == FL_END_OF_STREAM ? 0 : 1;
}
