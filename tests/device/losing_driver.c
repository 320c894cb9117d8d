/* A Vulkan driver that passes every call to a real one, until it is told to lose its device. */
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

#define DEVICE_LOST (-4)

typedef void *Word;
typedef Word (*Lookup)(Word, const char *);

static int spared = -1;
static Lookup device_lookup;

/* Once this many more buffers have been made, making another fails, as does every submission and wait. */
void lose_after(int buffers) { spared = buffers; }

static Word real(const char *name) { return dlsym(dlopen(getenv("REAL_DRIVER"), RTLD_NOW), name); }

/* Each of these takes at most five words. */
#define EACH(apply) \
    apply(vkCreateBuffer, 1) apply(vkQueueSubmit, 0) apply(vkWaitForFences, 0) apply(vkWaitSemaphores, 0)
#define DEFINE(name, counts)                                        \
    static int (*real_##name)(Word, Word, Word, Word, Word);        \
    static int own_##name(Word a, Word b, Word c, Word d, Word e) { \
        if (spared == 0) return DEVICE_LOST;                        \
        spared -= counts && spared > 0;                             \
        return real_##name(a, b, c, d, e);                          \
    }
#define REPLACE(name, counts) \
    if (found && !strcmp(wanted, #name)) return real_##name = found, own_##name;

EACH(DEFINE)

static Word device_function(Word device, const char *wanted) {
    Word found = device_lookup(device, wanted);
    EACH(REPLACE)
    return found;
}

Word vk_icdGetInstanceProcAddr(Word instance, const char *wanted) {
    Word found = ((Lookup)real("vk_icdGetInstanceProcAddr"))(instance, wanted);
    return strcmp(wanted, "vkGetDeviceProcAddr") ? found : (device_lookup = found, device_function);
}

int vk_icdNegotiateLoaderICDInterfaceVersion(unsigned *version) {
    return ((int (*)(unsigned *))real("vk_icdNegotiateLoaderICDInterfaceVersion"))(version);
}
