#include "picture.h"

#include <math.h>
#include <string.h>

#define MAX_SIDE 32768
#define MAX_ASPECT 16

typedef struct PixelFormat {
  const char* name; /* FFmpeg's. */
  GstVideoFormat video_format;
  int bits;
  int channels; /* With 1, the array has no axis for them. */
  gboolean is_planar;
} PixelFormat;

/* Where several fit an array, or one of GStreamer's formats, the first is assumed. */
static const PixelFormat FORMATS[] = {
    {"rgb24", GST_VIDEO_FORMAT_RGB, 8, 3, FALSE},
    {"bgr24", GST_VIDEO_FORMAT_BGR, 8, 3, FALSE},
    {"rgba", GST_VIDEO_FORMAT_RGBA, 8, 4, FALSE},
    {"bgra", GST_VIDEO_FORMAT_BGRA, 8, 4, FALSE},
    {"rgba64le", GST_VIDEO_FORMAT_RGBA64_LE, 16, 4, FALSE},
    {"rgb48le", GST_VIDEO_FORMAT_RGBA64_LE, 16, 3, FALSE},
    {"gray", GST_VIDEO_FORMAT_GRAY8, 8, 1, FALSE},
    {"gray16le", GST_VIDEO_FORMAT_GRAY16_LE, 16, 1, FALSE},
    {"nv12", GST_VIDEO_FORMAT_NV12, 8, 1, TRUE},
    {"yuv420p", GST_VIDEO_FORMAT_I420, 8, 1, TRUE},
};

static int rows_of_plane(const GstVideoInfo* info, guint plane) {
  return plane == 0 ? info->height : info->height / 2;
}

/* Fills in the rest from `format` and `padded`. */
static void lay_out(Picture* picture) {
  GstVideoInfo* dense = &picture->dense;
  *dense = picture->padded;
  dense->size = 0;
  for (guint plane = 0; plane < GST_VIDEO_INFO_N_PLANES(dense); ++plane) {
    dense->offset[plane] = dense->size;
    dense->stride[plane] =
        GST_VIDEO_INFO_COMP_WIDTH(dense, plane) * GST_VIDEO_INFO_COMP_PSTRIDE(dense, plane);
    dense->size += (gsize)dense->stride[plane] * rows_of_plane(dense, plane);
  }
  picture->shape[0] = picture->format->is_planar ? dense->height / 2 * 3 : dense->height;
  picture->shape[1] = dense->width;
  picture->shape[2] = picture->format->channels;
}

gboolean picture_from_caps(Picture* picture, const GstCaps* caps) {
  GstVideoInfo* info = &picture->padded;
  if (!caps || !gst_video_info_from_caps(info, caps)) return FALSE;
  for (const PixelFormat* format = FORMATS; format < FORMATS + G_N_ELEMENTS(FORMATS); ++format) {
    if (format->video_format != GST_VIDEO_INFO_FORMAT(info)) continue;
    if (format->is_planar && (info->width % 2 || info->height % 2)) return FALSE;
    picture->format = format;
    lay_out(picture);
    return TRUE;
  }
  return FALSE;
}

fl_array picture_array(Picture* picture) {
  return (fl_array){.tensor = {.device = {kDLCPU, 0},
                               .ndim = picture->format->channels == 1 ? 2 : 3,
                               .dtype = {kDLUInt, picture->format->bits, 1},
                               .shape = picture->shape}};
}

static gboolean is_aspect(gint64 width, gint64 height) {
  return width > 0 && width <= MAX_ASPECT * height && height <= MAX_ASPECT * width;
}

/* ---- Writing meta ---- */

static void pack_text(msgpack_packer* packer, const char* text) {
  msgpack_pack_str_with_body(packer, text, strlen(text));
}

static const char* name_of_matrix(GstVideoColorMatrix matrix) {
  if (matrix == GST_VIDEO_COLOR_MATRIX_BT2020) return "bt2020";
  /* SMPTE 240M is all but BT.709, as FCC is all but BT.601. */
  const gboolean is_709 =
      matrix == GST_VIDEO_COLOR_MATRIX_BT709 || matrix == GST_VIDEO_COLOR_MATRIX_SMPTE240M;
  return is_709 ? "bt709" : "bt601";
}

void picture_pack_meta(const Picture* picture, double pts, msgpack_sbuffer* meta) {
  const GstVideoInfo* info = &picture->padded;
  const gboolean is_yuv = GST_VIDEO_INFO_IS_YUV(info);
  const gboolean has_aspect = is_aspect(info->par_n, info->par_d) && info->par_n != info->par_d;
  msgpack_packer packer;
  msgpack_sbuffer_clear(meta);
  msgpack_packer_init(&packer, meta, msgpack_sbuffer_write);
  msgpack_pack_map(&packer, 2 + 2 * is_yuv + has_aspect);
  pack_text(&packer, "pix_fmt");
  pack_text(&packer, picture->format->name);
  pack_text(&packer, "pts");
  msgpack_pack_double(&packer, pts);
  if (is_yuv) {
    pack_text(&packer, "color_space");
    pack_text(&packer, name_of_matrix(info->colorimetry.matrix));
    pack_text(&packer, "color_range");
    pack_text(&packer, info->colorimetry.range == GST_VIDEO_COLOR_RANGE_0_255 ? "full" : "limited");
  }
  if (has_aspect) {
    const int divisor = gst_util_greatest_common_divisor(info->par_n, info->par_d);
    pack_text(&packer, "pixel_aspect");
    msgpack_pack_array(&packer, 2);
    msgpack_pack_int(&packer, info->par_n / divisor);
    msgpack_pack_int(&packer, info->par_d / divisor);
  }
}

/* ---- Reading meta. It may be anything, and what makes no sense counts as absent. ---- */

static gboolean is_text(msgpack_object value, const char* text) {
  return value.type == MSGPACK_OBJECT_STR && value.via.str.size == strlen(text) &&
         memcmp(value.via.str.ptr, text, value.via.str.size) == 0;
}

static msgpack_object find(msgpack_object meta, const char* key) {
  for (uint32_t i = 0; meta.type == MSGPACK_OBJECT_MAP && i < meta.via.map.size; ++i) {
    if (is_text(meta.via.map.ptr[i].key, key)) return meta.via.map.ptr[i].val;
  }
  return (msgpack_object){.type = MSGPACK_OBJECT_NIL};
}

static double as_number(msgpack_object value) {
  if (value.type == MSGPACK_OBJECT_POSITIVE_INTEGER) return value.via.u64;
  if (value.type == MSGPACK_OBJECT_NEGATIVE_INTEGER) return value.via.i64;
  const gboolean is_float =
      value.type == MSGPACK_OBJECT_FLOAT32 || value.type == MSGPACK_OBJECT_FLOAT64;
  return is_float ? value.via.f64 : NAN;
}

static gboolean is_positive_int(msgpack_object value) {
  return value.type == MSGPACK_OBJECT_POSITIVE_INTEGER && value.via.u64 > 0 &&
         value.via.u64 <= G_MAXINT;
}

static void read_colors_and_aspect(GstVideoInfo* info, msgpack_object meta) {
  if (GST_VIDEO_INFO_IS_YUV(info)) {
    const msgpack_object space = find(meta, "color_space");
    const char* name = is_text(space, "bt709")    ? GST_VIDEO_COLORIMETRY_BT709
                       : is_text(space, "bt2020") ? GST_VIDEO_COLORIMETRY_BT2020
                                                  : GST_VIDEO_COLORIMETRY_BT601;
    gst_video_colorimetry_from_string(&info->colorimetry, name);
    if (is_text(find(meta, "color_range"), "full")) {
      info->colorimetry.range = GST_VIDEO_COLOR_RANGE_0_255;
    }
  }
  const msgpack_object aspect = find(meta, "pixel_aspect");
  if (aspect.type != MSGPACK_OBJECT_ARRAY || aspect.via.array.size != 2) return;
  const msgpack_object* sides = aspect.via.array.ptr;
  if (!is_positive_int(sides[0]) || !is_positive_int(sides[1])) return;
  if (!is_aspect(sides[0].via.u64, sides[1].via.u64)) return;
  info->par_n = sides[0].via.u64;
  info->par_d = sides[1].via.u64;
}

static gboolean fits(const PixelFormat* format, const DLTensor* tensor) {
  if (tensor->ndim != 2 && tensor->ndim != 3) return FALSE;
  const int64_t rows = tensor->shape[0], width = tensor->shape[1];
  if (format->is_planar && (rows % 3 || width % 2)) return FALSE;
  const int64_t height = format->is_planar ? rows / 3 * 2 : rows;
  return tensor->dtype.code == kDLUInt && tensor->dtype.bits == format->bits &&
         (tensor->ndim == 3 ? tensor->shape[2] : 1) == format->channels && height > 0 &&
         width > 0 && height <= MAX_SIDE && width <= MAX_SIDE;
}

static char* explain_misfit(const DLTensor* tensor) {
  static const char* const TYPES[] = {"int", "uint", "float", "opaque", "bfloat", "complex"};
  const DLDataType type = tensor->dtype;
  GString* text = g_string_new("its array is ");
  if (type.code == kDLBool) {
    g_string_append(text, "bool");
  } else {
    const char* name = type.code < G_N_ELEMENTS(TYPES) ? TYPES[type.code] : "float";
    g_string_append_printf(text, "%s%d", name, type.bits * type.lanes);
  }
  g_string_append(text, " of shape (");
  for (int axis = 0; axis < tensor->ndim; ++axis) {
    g_string_append_printf(text, "%s%" G_GINT64_FORMAT, axis ? ", " : "", tensor->shape[axis]);
  }
  g_string_append_printf(text,
                         "), which is no picture for GStreamer. Write uint8 or uint16, as (height, "
                         "width) or (height, width, 3 or 4), with sides of up to %d.",
                         MAX_SIDE);
  return g_string_free(text, FALSE);
}

static char* describe(Picture* picture, const DLTensor* tensor, msgpack_object meta) {
  const msgpack_object declared = find(meta, "pix_fmt");
  const PixelFormat* chosen = NULL;
  for (const PixelFormat* format = FORMATS; format < FORMATS + G_N_ELEMENTS(FORMATS); ++format) {
    if (fits(format, tensor) && (!chosen || is_text(declared, format->name))) chosen = format;
  }
  if (!chosen) return explain_misfit(tensor);
  const guint height = chosen->is_planar ? tensor->shape[0] / 3 * 2 : tensor->shape[0];
  if (!gst_video_info_set_format(&picture->padded, chosen->video_format, tensor->shape[1],
                                 height)) {
    return g_strdup("its picture is too large for GStreamer.");
  }
  read_colors_and_aspect(&picture->padded, meta);
  picture->format = chosen;
  lay_out(picture);
  return NULL;
}

char* picture_from_frame(Picture* picture, double* pts, const DLTensor* tensor,
                         const fl_frame_info* info) {
  if (tensor->device.device_type != kDLCPU) {
    return g_strdup(
        "it lies on a GPU, and framelanesrc reads host memory. Write it to a host lane.");
  }
  msgpack_unpacked unpacked;
  msgpack_unpacked_init(&unpacked);
  msgpack_object meta = {.type = MSGPACK_OBJECT_NIL};
  if (msgpack_unpack_next(&unpacked, info->meta, info->meta_size, NULL) == MSGPACK_UNPACK_SUCCESS) {
    meta = unpacked.data;
  }
  *pts = as_number(find(meta, "pts"));
  char* problem = describe(picture, tensor, meta);
  msgpack_unpacked_destroy(&unpacked);
  return problem;
}

/* ---- Layouts ---- */

gboolean picture_needs_video_meta(const Picture* picture) {
  return picture->dense.size != picture->padded.size;
}

void picture_add_video_meta(const Picture* picture, GstBuffer* buffer) {
  GstVideoInfo dense = picture->dense;
  gst_buffer_add_video_meta_full(buffer, GST_VIDEO_FRAME_FLAG_NONE, GST_VIDEO_INFO_FORMAT(&dense),
                                 dense.width, dense.height, GST_VIDEO_INFO_N_PLANES(&dense),
                                 dense.offset, dense.stride);
}

gboolean picture_is_dense(const Picture* picture, const GstVideoFrame* frame) {
  const GstVideoInfo* dense = &picture->dense;
  for (guint plane = 0; plane < GST_VIDEO_INFO_N_PLANES(dense); ++plane) {
    if (frame->info.stride[plane] != dense->stride[plane] ||
        frame->data[plane] != (guint8*)frame->data[0] + dense->offset[plane]) {
      return FALSE;
    }
  }
  return TRUE;
}

gboolean picture_gains_alpha(const Picture* picture) {
  return GST_VIDEO_INFO_HAS_ALPHA(&picture->dense) && picture->format->channels == 3;
}

static guint8* row_of(const GstVideoFrame* frame, guint plane, int row) {
  return (guint8*)frame->data[plane] + (gssize)row * frame->info.stride[plane];
}

void picture_copy_to_array(const Picture* picture, const GstVideoFrame* from, guint8* to) {
  const GstVideoInfo* dense = &picture->dense;
  if (picture_is_dense(picture, from)) {
    memcpy(to, from->data[0], dense->size);
    return;
  }
  for (guint plane = 0; plane < GST_VIDEO_INFO_N_PLANES(dense); ++plane) {
    for (int row = 0; row < rows_of_plane(dense, plane); ++row, to += dense->stride[plane]) {
      memcpy(to, row_of(from, plane, row), dense->stride[plane]);
    }
  }
}

static void widen_rgb48(const GstVideoInfo* info, const guint8* from, GstVideoFrame* to) {
  for (int row = 0; row < info->height; ++row) {
    guint8* pixel = row_of(to, 0, row);
    for (int x = 0; x < info->width; ++x, pixel += 8, from += 6) {
      memcpy(pixel, from, 6);
      pixel[6] = pixel[7] = 0xff;
    }
  }
}

void picture_copy_from_array(const Picture* picture, const guint8* from, GstVideoFrame* to) {
  const GstVideoInfo* dense = &picture->dense;
  if (picture_gains_alpha(picture)) {
    widen_rgb48(dense, from, to);
    return;
  }
  for (guint plane = 0; plane < GST_VIDEO_INFO_N_PLANES(dense); ++plane) {
    const int size = dense->stride[plane];
    for (int row = 0; row < rows_of_plane(dense, plane); ++row, from += size) {
      memcpy(row_of(to, plane, row), from, size);
      memset(row_of(to, plane, row) + size, 0, to->info.stride[plane] - size);
    }
  }
}
