"""A Vulkan instance, with the validation layer if DEG_VULKAN_VALIDATION asks for it.

The `vulkan` package's constructors fill in `sType`. They free a struct that is built inline inside a list, so each one
is kept in a variable. Calls go to its `lib`, which is quicker than its wrappers and gives results as numbers.
"""

import os
from collections.abc import Callable
from typing import Any

import vulkan as vk
from vulkan import ffi, lib

from deg.compiler.errors import BackendError
from deg.runtime.drivers.adapters import DRIVER_ADVICE
from deg.runtime.drivers.guard import Guard
from deg.runtime.drivers.pool import OutOfMemory

VALIDATION_LAYER = "VK_LAYER_KHRONOS_validation"


class Instance:
    def __init__(self) -> None:
        self.guard = Guard("Vulkan")
        self._layer_version = _validation_version()
        validate = self._layer_version is not None
        application = vk.VkApplicationInfo(pEngineName="deg", apiVersion=vk.VK_MAKE_VERSION(1, 3, 0))
        offered = extension_names(
            self.listed(lib.vkEnumerateInstanceExtensionProperties, "VkExtensionProperties", ffi.NULL)
        )
        # MoltenVK's devices are listed only on request.
        portability = sorted(offered & {"VK_KHR_portability_enumeration"})
        hazards = vk.VkValidationFeaturesEXT(
            pEnabledValidationFeatures=[vk.VK_VALIDATION_FEATURE_ENABLE_SYNCHRONIZATION_VALIDATION_EXT]
        )
        info = vk.VkInstanceCreateInfo(
            pNext=hazards if validate else None,
            flags=vk.VK_INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR if portability else 0,
            pApplicationInfo=application,
            ppEnabledLayerNames=[VALIDATION_LAYER] if validate else [],
            ppEnabledExtensionNames=portability + ["VK_EXT_debug_utils", "VK_EXT_validation_features"] * validate,
        )
        handle = ffi.new("VkInstance *")
        if result := lib.vkCreateInstance(ffi.addressof(info), ffi.NULL, handle):
            raise BackendError(f"Vulkan found no driver ({result_name(result)}). {DRIVER_ADVICE}")
        self.handle = handle[0]
        if validate:
            self._listen()

    def permits(self, header_version: int) -> bool:
        """Whether an extension from this release of Vulkan's headers may be used. A layer refuses what it predates."""
        return self._layer_version is None or self._layer_version >= header_version

    def function(self, name: str) -> Any:
        return ffi.cast(f"PFN_{name}", lib.vkGetInstanceProcAddr(self.handle, name.encode()))

    def check(self, result: int, doing: str) -> None:
        if result == vk.VK_ERROR_DEVICE_LOST:
            self.guard.fail(f"the driver reported it when asked to {doing}.")
        self.guard.check(doing)
        if result < 0:
            full = result in (vk.VK_ERROR_OUT_OF_DEVICE_MEMORY, vk.VK_ERROR_OUT_OF_HOST_MEMORY)
            raise (OutOfMemory if full else BackendError)(f"Vulkan failed to {doing}: {result_name(result)}")

    @staticmethod
    def listed(function: Callable[..., int | None], item: str, *arguments: Any, tag: int = 0) -> Any:
        """Vulkan's two calls, for a count and then for the items. `tag` is their `sType`, if they have one."""
        count = ffi.new("uint32_t *")
        function(*arguments, count, ffi.NULL)
        items = ffi.new(f"{item}[]", [{"sType": tag}] * count[0] if tag else count[0])
        if count[0]:
            function(*arguments, count, items)
        return items

    def _listen(self) -> None:
        def heard(_severity: int, _kind: int, data: Any, _user: Any) -> bool:
            self.guard.report(ffi.string(data.pMessage).decode(errors="replace"))
            return True  # The layer then keeps the faulty call from the driver.

        self._callback = ffi.callback("PFN_vkDebugUtilsMessengerCallbackEXT", heard)
        info = vk.VkDebugUtilsMessengerCreateInfoEXT(
            messageSeverity=vk.VK_DEBUG_UTILS_MESSAGE_SEVERITY_ERROR_BIT_EXT,
            messageType=vk.VK_DEBUG_UTILS_MESSAGE_TYPE_VALIDATION_BIT_EXT,
        )
        info.pfnUserCallback = self._callback
        create = self.function("vkCreateDebugUtilsMessengerEXT")
        result = create(self.handle, ffi.addressof(info), ffi.NULL, ffi.new("VkDebugUtilsMessengerEXT *"))
        self.check(result, "listen to the validation layer")


def extension_names(extensions: Any) -> set[str]:
    return {ffi.string(extension.extensionName).decode() for extension in extensions}


def result_name(result: int) -> str:
    return vk.exception_codes[result].__name__ if result in vk.exception_codes else f"error {result}"


def _validation_version() -> int | None:
    """The release of the headers that the layer was built with, or None if validation is off."""
    if os.environ.get("DEG_VULKAN_VALIDATION", "0") in ("", "0"):
        return None
    layers = Instance.listed(lib.vkEnumerateInstanceLayerProperties, "VkLayerProperties")
    for layer in layers:
        if ffi.string(layer.layerName).decode() == VALIDATION_LAYER:
            return vk.VK_VERSION_PATCH(layer.specVersion)
    raise BackendError(
        f"DEG_VULKAN_VALIDATION is set, but {VALIDATION_LAYER} is not installed. "
        "Install it (`apt install vulkan-validationlayers`, or the Vulkan SDK), or unset the variable."
    )
