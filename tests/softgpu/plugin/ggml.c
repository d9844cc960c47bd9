/* What the other files need to know of the ggml, and the environment, in which they find themselves. */
#include "softgpu.h"

void *cpu_library;

/* Finds a field by its value, because its place differs between versions of ggml. */
int slot_of(void **object, void *value) {
    for (int slot = 0; slot < MOST_SLOTS; slot++) {
        if (object[slot] == value) return slot;
    }
    fprintf(stderr, "softgpu: this version of ggml has an unknown layout\n");
    abort();
}

/* Reads a number from the environment. One that is not set is 0. */
long setting(const char *name) {
    const char *text = getenv(name);
    return text ? atol(text) : 0;
}

bool is_hollow(void) { return !getenv("SOFTGPU_COMPUTES"); }

/* Because this library is preloaded, this stands before the CPU backend's function of the same name. */
EXPORTED int ggml_graph_compute(void *graph, void *plan) {
    if (!is_hollow()) return GGML(int, "graph_compute", graph, plan);
    usleep(setting("SOFTGPU_STEP_MS") * 1000);
    return 0; /* GGML_STATUS_SUCCESS */
}
