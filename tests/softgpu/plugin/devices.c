/* The cards as ggml's devices, and the entry points through which the servers find them. */
#include "softgpu.h"

#include <link.h>

enum {
    DEVICE_TYPE_GPU = 1,
    SUPPORTS_OPERATION = 9, /* A slot of a device. */
    BACKEND_NAME = 1,       /* A slot of a backend. */
    OFFLOAD_BATCH = 32      /* From this many tokens, CUDA computes a layer even if its weights are on the CPU. */
};

/* The slots of a registry. */
enum { API_VERSION, REGISTRY_NAME, DEVICE_COUNT, DEVICE_AT };

/* The first fields of ggml_tensor. */
typedef struct {
    int type;
    void *buffer;
    int64_t shape[4];
    size_t strides[4];
    int operation;
} Tensor;

/* ggml_backend_dev_props, as llama.cpp has it. */
typedef struct {
    const char *name, *description;
    size_t free, total;
    int type;
    const char *pci_address;
    bool capabilities[4];
} Properties;

/* The same, as Ollama has patched it. */
typedef struct {
    const char *name, *description;
    size_t free;
    const char *id;
    size_t total;
    int type;
    const char *pci_address;
    bool capabilities[4];
    int driver_version[2], compute_version[2], is_integrated;
    const char *library;
} OllamaProperties;

static const char LIBRARY[] = "ROCm";
static Card cards[MOST_CARDS];
static size_t card_count;
static void *registry[MOST_SLOTS];
static void **cpu_device;
static bool is_ollama;

/* ---- A device */

static const char *get_name(Card *card) { return card->name; }
static const char *get_description(Card *card) { return "Software GPU"; }
static int get_type(Card *card) { return DEVICE_TYPE_GPU; }
static void *get_buffer_type(Card *card) { return card->buffer_type; }
static bool supports_buffer_type(Card *card, void *type) { return type == card->buffer_type; }

static bool supports_operation(Card *card, Tensor *node) {
    bool (*cpu_supports)(void *, Tensor *) = cpu_device[SUPPORTS_OPERATION];
    return cpu_supports(cpu_device, node);
}

static void get_memory(Card *card, size_t *free, size_t *total) {
    *free = pool_free(card->number);
    *total = pool_total(card->number);
}

static void get_properties(Card *card, void *out) {
    if (is_ollama) {
        *(OllamaProperties *)out = (OllamaProperties){
            .name = card->name,
            .description = get_description(card),
            .free = pool_free(card->number),
            .id = card->id,
            .total = pool_total(card->number),
            .type = DEVICE_TYPE_GPU,
            .pci_address = card->pci_address,
            .driver_version = {7, 0},
            .compute_version = {0x11, 0}, /* gfx1100 */
            .library = LIBRARY,
        };
    } else {
        *(Properties *)out = (Properties){
            .name = card->name,
            .description = get_description(card),
            .free = pool_free(card->number),
            .total = pool_total(card->number),
            .type = DEVICE_TYPE_GPU,
            .pci_address = card->pci_address,
        };
    }
}

/* Follows CUDA's rule, which decides how large the compute buffer of a spilled model is. */
static bool offloads_operation(Card *card, Tensor *node) {
    const char *operation = GGML(const char *, "op_name", node->operation);
    if (!strcmp(operation, "GET_ROWS")) return false;
    if (!strcmp(operation, "MUL_MAT")) return node->shape[1] >= OFFLOAD_BATCH;
    if (!strcmp(operation, "MUL_MAT_ID") || !strncmp(operation, "ROPE", 4)) return node->shape[2] >= OFFLOAD_BATCH;
    return node->shape[1] * node->shape[2] * node->shape[3] >= OFFLOAD_BATCH;
}

static const char *get_backend_name(void *backend) { return get_name(GGML(Card *, "backend_get_device", backend)); }

/* Starts a CPU backend that says it belongs to the card. */
static void *start_backend(Card *card, const char *parameters) {
    void **backend = GGML(void **, "backend_cpu_init");
    GGML(void, "backend_cpu_set_n_threads", backend, 1);
    backend[BACKEND_NAME] = get_backend_name;
    backend[slot_of(backend, cpu_device)] = card->device;
    return backend;
}

static void add_card(int number, void *cpu_registry) {
    void *functions[] = {
        get_name,
        get_description,
        get_memory,
        get_type,
        get_properties,
        start_backend,
        get_buffer_type,
        NULL, /* There is no pinned host memory. */
        NULL, /* A mapped file cannot serve as a buffer. */
        supports_operation,
        supports_buffer_type,
        offloads_operation,
    };
    Card *card = &cards[card_count];
    memcpy(card->device, functions, sizeof functions);
    card->device[slot_of(cpu_device, cpu_registry)] = registry;
    fill_buffer_type(card, is_ollama);
    card->number = number;
    sprintf(card->name, "%s%zu", LIBRARY, card_count);
    sprintf(card->id, "GPU-%d", number);
    sprintf(card->pci_address, "0000:%02x:00.0", 3 + 4 * number); /* sysfs.py gives the cards the same addresses. */
    card_count++;
}

/* ---- The registry */

static const char *get_registry_name(void *self) { return LIBRARY; }
static size_t get_device_count(void *self) { return card_count; }
static void *get_device(void *self, size_t index) { return cards[index].device; }

static int find_cpu_library(struct dl_phdr_info *library, size_t size, void *path) {
    if (!strstr(library->dlpi_name, "/libggml-cpu")) return false;
    *(const char **)path = library->dlpi_name;
    return true;
}

/* A mask lists numbers or ids, and a card's number is the only digit in either. */
static bool is_visible(int number) {
    const char *mask = getenv("ROCR_VISIBLE_DEVICES");
    if (!mask) mask = getenv("HIP_VISIBLE_DEVICES");
    return !mask || strchr(mask, '0' + number);
}

EXPORTED void *ggml_backend_init(void) {
    if (registry[API_VERSION]) return registry;
    const char *path = NULL;
    if (!getenv("SOFTGPU") || !dl_iterate_phdr(find_cpu_library, &path)) return NULL;
    cpu_library = dlopen(path, RTLD_NOW);
    is_ollama = dlsym(cpu_library, "ggml_backend_dev_reset") != NULL;

    void **cpu_registry = GGML(void **, "backend_cpu_reg");
    cpu_device = GGML(void **, "backend_reg_dev_get", cpu_registry, (size_t)0);
    int count = pool_open();
    for (int number = 0; number < count; number++) {
        if (is_visible(number)) add_card(number, cpu_registry);
    }
    if (is_hollow()) make_host_buffers_hollow();

    registry[API_VERSION] = cpu_registry[API_VERSION];
    registry[REGISTRY_NAME] = get_registry_name;
    registry[DEVICE_COUNT] = get_device_count;
    registry[DEVICE_AT] = get_device;
    return registry;
}

/* conda-forge's llama.cpp has its backends linked in and ignores GGML_BACKEND_PATH, so this takes Vulkan's place. */
EXPORTED void *ggml_backend_vk_reg(void) { return ggml_backend_init(); }
