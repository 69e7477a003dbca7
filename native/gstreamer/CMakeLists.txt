find_package(PkgConfig REQUIRED)
pkg_check_modules(GSTREAMER REQUIRED IMPORTED_TARGET gstreamer-video-1.0>=1.22)
pkg_search_module(MSGPACK REQUIRED IMPORTED_TARGET msgpack-c msgpack)
pkg_get_variable(plugins gstreamer-1.0 pluginsdir)
set(FRAMELANE_GSTREAMER_DIR ${plugins} CACHE PATH "Where to install the GStreamer plugin")

# It has a private copy of libframelane, so that it is one file to install.
add_library(gstframelane MODULE outlet.c picture.c plugin.c pool.c sink.c source.c
                                $<TARGET_OBJECTS:framelane>)
set(exports ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
target_include_directories(gstframelane PRIVATE ../include)
target_compile_definitions(gstframelane PRIVATE FRAMELANE_VERSION="${PROJECT_VERSION}")
target_link_libraries(gstframelane PRIVATE core PkgConfig::GSTREAMER PkgConfig::MSGPACK)
target_link_options(gstframelane PRIVATE "LINKER:--version-script=${exports}" "LINKER:--no-undefined")
set_target_properties(gstframelane PROPERTIES C_STANDARD 11 LINK_DEPENDS ${exports})
install(TARGETS gstframelane DESTINATION ${FRAMELANE_GSTREAMER_DIR} COMPONENT gstreamer)
