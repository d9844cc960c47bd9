/* Buffers. One on a card is charged to the pool. A hollow one keeps no data, and takes almost no RAM at any size. */
#include "softgpu.h"

#include <sys/mman.h>

/* The slots of a buffer. The last two are counted back from its type, as newer versions add slots before them. */
enum { FREE_BUFFER = 0, SET_TENSOR = 4, GET_TENSOR = 5, COPY_TENSOR_BEFORE_TYPE = 3, CLEAR_BEFORE_TYPE = 2 };

/* The slots of a buffer type. Ollama's has one more function before the device. */
enum { TYPE_NAME = 0, ALLOCATE = 1, ALIGNMENT = 2, DEVICE = 6, DEVICE_IN_OLLAMA = 7 };

/* The RAM behind a hollow buffer. It is enough for the logits, which are the only data that a server reads back. */
enum { WINDOW_BYTES = 8 << 20 };

/* The tokens of which answers are made. models.py makes them plain text. Ollama ends an answer that repeats one. */
enum { FIRST_LIKELY_TOKEN = 1000, LIKELY_TOKENS = 64, LIKELY_LOGIT = 100 };

/* ---- Memory */

/* Maps one small window again and again, because the servers also write to host buffers through plain pointers.
 * Shared memory does not count against RLIMIT_DATA, which therefore limits only the RAM that a server really takes. */
static void *map_hollow(size_t size) {
    char *memory = mmap(NULL, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    int window = memfd_create("softgpu", MFD_CLOEXEC);
    if (memory == MAP_FAILED || ftruncate(window, WINDOW_BYTES)) abort();
    for (size_t start = 0; start < size; start += WINDOW_BYTES) {
        size_t length = size - start < WINDOW_BYTES ? size - start : WINDOW_BYTES;
        if (mmap(memory + start, length, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, window, 0) == MAP_FAILED) abort();
    }
    close(window);
    return memory;
}

static void *map_real(size_t size) {
    void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) abort();
    return memory;
}

static void unmap_buffer(void *buffer) {
    munmap(GGML(void *, "backend_buffer_get_base", buffer), GGML(size_t, "backend_buffer_get_size", buffer));
}

/* ---- What a hollow buffer does */

static bool do_nothing(void) { return true; }

/* Gives logits that never end an answer, so that an answer has exactly as many tokens as were asked for. */
static void get_logits(void *buffer, void *tensor, float *logits, size_t offset, size_t size) {
    memset(logits, 0, size);
    if (size / sizeof(float) < FIRST_LIKELY_TOKEN + LIKELY_TOKENS) return;
    for (int token = 0; token < LIKELY_TOKENS; token++) logits[FIRST_LIKELY_TOKEN + token] = LIKELY_LOGIT;
}

/* ---- Allocation */

static void **new_buffer(void *type, size_t size) {
    void *memory = is_hollow() ? map_hollow(size) : map_real(size);
    void **buffer = GGML(void **, "backend_cpu_buffer_from_ptr", memory, size);
    int type_slot = slot_of(buffer, GGML(void *, "backend_buffer_get_type", buffer));
    buffer[type_slot] = type;
    buffer[FREE_BUFFER] = unmap_buffer;
    if (is_hollow()) {
        buffer[SET_TENSOR] = do_nothing;
        buffer[GET_TENSOR] = get_logits;
        buffer[type_slot - COPY_TENSOR_BEFORE_TYPE] = do_nothing;
        buffer[type_slot - CLEAR_BEFORE_TYPE] = do_nothing;
    }
    return buffer;
}

static Card *card_of(void *type) { return (Card *)((char *)type - offsetof(Card, buffer_type)); }

static void free_on_card(void *buffer) {
    Card *card = card_of(GGML(void *, "backend_buffer_get_type", buffer));
    unmap_buffer(buffer);
    pool_give_back(card->number, GGML(size_t, "backend_buffer_get_size", buffer));
}

static void *allocate_on_card(void *type, size_t size) {
    int number = card_of(type)->number;
    if (!pool_take(number, size)) {
        /* These are the words of ggml's CUDA and ROCm backend. Ollama passes them on to its client. */
        fprintf(stderr, "softgpu: allocating %.2f MiB on device %d: cudaMalloc failed: out of memory\n",
                size / 1048576.0, number);
        return NULL;
    }
    void **buffer = new_buffer(type, size);
    buffer[FREE_BUFFER] = free_on_card;
    return buffer;
}

static const char *type_name(void *type) { return card_of(type)->name; }

void fill_buffer_type(Card *card, bool is_ollama) {
    void **host_type = GGML(void **, "backend_cpu_buffer_type");
    card->buffer_type[TYPE_NAME] = type_name;
    card->buffer_type[ALLOCATE] = allocate_on_card;
    card->buffer_type[ALIGNMENT] = host_type[ALIGNMENT];
    card->buffer_type[is_ollama ? DEVICE_IN_OLLAMA : DEVICE] = card->device;
}

/* Keeps the layers that spill to the CPU from taking real RAM. */
void make_host_buffers_hollow(void) {
    void **host_type = GGML(void **, "backend_cpu_buffer_type");
    host_type[ALLOCATE] = new_buffer;
}
