/* The GStreamer plugin: framelanesink and framelanesrc. docs/sources.md is the manual. */
#include <gst/gst.h>

#define PACKAGE "framelane"

GST_ELEMENT_REGISTER_DECLARE(framelanesink);
GST_ELEMENT_REGISTER_DECLARE(framelanesrc);

static gboolean register_elements(GstPlugin* plugin) {
  return GST_ELEMENT_REGISTER(framelanesink, plugin) && GST_ELEMENT_REGISTER(framelanesrc, plugin);
}

GST_PLUGIN_DEFINE(GST_VERSION_MAJOR, 22, framelane, "Video between processes, with no copy",
                  register_elements, FRAMELANE_VERSION, "Apache 2.0", PACKAGE, PACKAGE)
