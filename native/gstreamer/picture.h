/* How GStreamer's raw video and a lane's arrays and meta stand for each other. */
#pragma once

#include <framelane.h>
#include <gst/video/video.h>
#include <msgpack.h>

#define PICTURE_CAPS                                                                          \
  GST_VIDEO_CAPS_MAKE("{ RGB, BGR, RGBA, BGRA, RGBA64_LE, GRAY8, GRAY16_LE }")                \
  "; video/x-raw, format = (string) { NV12, I420 }, width = (int) [ 2, 32768, 2 ], height = " \
  "(int) [ 2, 32768, 2 ], framerate = " GST_VIDEO_FPS_RANGE

typedef struct {
  const struct PixelFormat* format;
  GstVideoInfo padded; /* GStreamer's default layout, whose rows are multiples of 4 bytes. */
  GstVideoInfo dense;  /* The lane's layout. */
  int64_t shape[3];
} Picture;

gboolean picture_from_caps(Picture* picture, const GstCaps* caps);
/* Returns NULL, or else why the array is no such picture, to be freed. `pts` is NAN if unknown. */
char* picture_from_frame(Picture* picture, double* pts, const DLTensor* tensor,
                         const fl_frame_info* info);

/* It has no data, and refers to `picture`. */
fl_array picture_array(Picture* picture);
void picture_pack_meta(const Picture* picture, double pts, msgpack_sbuffer* meta);

/* Whether only a GstVideoMeta can describe the lane's layout. */
gboolean picture_needs_video_meta(const Picture* picture);
void picture_add_video_meta(const Picture* picture, GstBuffer* buffer);
/* Whether a mapped frame lies as it would in a lane. */
gboolean picture_is_dense(const Picture* picture, const GstVideoFrame* frame);

/* Whether GStreamer's format has an alpha channel that the array lacks, so that it needs a copy. */
gboolean picture_gains_alpha(const Picture* picture);
void picture_copy_to_array(const Picture* picture, const GstVideoFrame* from, guint8* to);
void picture_copy_from_array(const Picture* picture, const guint8* from, GstVideoFrame* to);
