/* What the stand-ins for HIP and CUDA share: two GPUs whose memory is the host's.
 *
 * They tell machine.py what is asked of them, and it decides when a kernel runs. A function may
 * declare fewer parameters than its caller passes, which the calling convention allows. */

#include <stdlib.h>
#include <string.h>

enum { GPUS = 2, INVALID_CONTEXT = 201, NOT_SUPPORTED = 801 };

typedef struct { int gpu; } Context;
typedef struct { void *stream; } Event;

void (*on_launch)(int gpu, void *stream, const unsigned *grid_block_shared, void **arguments);
void (*on_wait)(void *stream);
void (*on_other_call)(const char *name);

static Context contexts[GPUS] = {{0}, {1}};
static _Thread_local Context *current, *pushed_over[16];
static _Thread_local int pushes;
static _Atomic int unfinished_launches;

int current_gpu(void) { return current ? current->gpu : -1; }
void set_current_gpu(int gpu) { current = &contexts[gpu]; }
void finish_launch(void) { unfinished_launches--; }

#define SAME_AS(function, name) int name() __attribute__((alias(#function)));
#define IGNORED(name) int name(void) { return 0; }
/* The driver insists that it exists, but a launch has no business with it. */
#define REFUSED(name) int name(void) { on_other_call(#name); return NOT_SUPPORTED; }

static int count_gpus(int *count) { *count = GPUS; return 0; }
static int get_gpu(int *gpu, int index) { *gpu = index; return 0; }
static int get_name(char *name) { strcpy(name, "stand-in"); return 0; }
static int get_uuid(char *uuid, int gpu) { memset(uuid, gpu + 1, 16); return 0; }
/* True as a flag, and ample as a limit. */
static int get_attribute(int *value) { *value = 1 << 20; return 0; }
static int make_handle(void **handle) { *handle = calloc(1, sizeof(Event)); return 0; }

static int retain_context(Context **context, int gpu) { *context = &contexts[gpu]; return 0; }
static int set_context(Context *context) { current = context; return 0; }
static int push_context(Context *context) { pushed_over[pushes++] = current; return set_context(context); }
static int pop_context(Context **context) {
  if (context) *context = current;
  return set_context(pushed_over[--pushes]);
}

static int load_module(Context **module) {
  *module = current;
  return current ? 0 : INVALID_CONTEXT;
}
static int get_function(Context **function, Context *module) { *function = module; return 0; }
static int launch(Context *function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                  unsigned block_y, unsigned block_z, unsigned shared, void *stream, void **arguments) {
  unsigned sizes[] = {grid_x, grid_y, grid_z, block_x, block_y, block_z, shared};
  unfinished_launches++;
  on_launch(function->gpu, stream, sizes, arguments);
  return 0;
}

static int record_event(Event *event, void *stream) { event->stream = stream; return 0; }
/* IREE holds the GIL while it waits for a module's constants, so an idle GPU must not call Python. */
static int wait_for_stream(void *stream) {
  if (unfinished_launches) on_wait(stream);
  return 0;
}
static int wait_for_event(Event *event) { return wait_for_stream(event->stream); }
static int make_stream_wait(void *stream, Event *event) { return wait_for_event(event); }
static int call_after_stream(void *stream, void (*function)(void *), void *data) {
  wait_for_stream(stream);
  function(data);
  return 0;
}

/* Only a module's constants need these. Any other copy is refused. */
static void *allocated;
static int allocate(void **memory, size_t size) {
  on_other_call("allocate");
  *memory = allocated = aligned_alloc(256, (size + 255) / 256 * 256);
  return 0;
}
static int release(void *memory) { free(memory); return 0; }
static int copy(void *to, const void *from, size_t size) {
  if (to != allocated) { on_other_call("copy"); return NOT_SUPPORTED; }
  memcpy(to, from, size);
  return 0;
}
static int get_device_pointer(void **on_device, void *memory) { *on_device = memory; return 0; }
