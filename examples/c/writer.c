/* Waits for a reader, and publishes 100 frames of 480x640x3 uint8. Frame i is filled with i.
 *
 *   cc writer.c -o writer $(framelane config --cflags --libs)
 *   ./writer cam
 */
#include <framelane.h>
#include <stdio.h>
#include <string.h>

enum { FRAMES = 100, HEIGHT = 480, WIDTH = 640, CHANNELS = 3 };

static fl_status publish(fl_writer* writer, int value) {
  int64_t shape[] = {HEIGHT, WIDTH, CHANNELS};
  const fl_array image = {.tensor = {.ndim = 3, .shape = shape, .dtype = {kDLUInt, 8, 1}}};
  fl_draft* draft;
  const fl_status status = fl_writer_loan(writer, &image, 1, FL_FOREVER, &draft);
  if (status != FL_OK) return status;
  /* Readers map this very memory. */
  memset(fl_draft_array(draft, 0)->tensor.data, value, HEIGHT * WIDTH * CHANNELS);
  return fl_draft_publish(draft, NULL, NULL);
}

int main(int argc, char** argv) {
  if (argc != 2) {
    fprintf(stderr, "usage: %s LANE\n", argv[0]);
    return 2;
  }
  fl_writer* writer;
  fl_status status = fl_writer_open(argv[1], NULL, &writer);
  if (status == FL_OK) status = fl_writer_wait_for_readers(writer, 1, FL_FOREVER);
  for (int i = 0; i < FRAMES && status == FL_OK; ++i) status = publish(writer, i);
  if (status != FL_OK) {
    fprintf(stderr, "%s\n", fl_last_error());
    fl_writer_fail(writer, fl_last_error());
    return 1;
  }
  fl_writer_close(writer);
  return 0;
}
