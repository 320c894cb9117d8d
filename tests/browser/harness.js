// The names that the tests' scripts see.

async function newDevice(requiredFeatures = [], requiredLimits = {}) {
  return (await navigator.gpu.requestAdapter()).requestDevice({ requiredFeatures, requiredLimits });
}

async function start(features) {
  globalThis.load = (await import(new URL("deg.js", location))).load;
  globalThis.deg = await load({ device: await newDevice(features) });
}

const values = async (tensor) => [...(await tensor.read())];

/** A tensor that holds 0, 1, 2 and so on. */
function counting(shape, dtype = "f32", library = deg) {
  return library.tensor([...Array(shape.reduce((a, b) => a * b, 1)).keys()], shape, dtype);
}

/** Counts the calls of some methods of an object from now on. */
function spy(object, ...methods) {
  const counts = Object.fromEntries(methods.map((name) => [name, 0]));
  for (const name of methods) {
    const original = object[name].bind(object);
    object[name] = (...args) => (counts[name]++, original(...args));
  }
  return counts;
}

async function callKernel(kernel, packed, places, options, written) {
  const tensors = {};
  for (const [name, { data, shape, dtype }] of Object.entries(packed)) {
    tensors[name] = deg.tensor(Uint8Array.from(atob(data), (char) => char.charCodeAt(0)).buffer, shape, dtype);
  }
  for (const [name, place] of Object.entries(places)) options[name] = tensors[place];
  deg.ops[kernel](options);
  const results = {};
  for (const name of written) {
    const bytes = new Uint8Array(await options[name].readBytes());
    results[name] = btoa(Array.from(bytes, (byte) => String.fromCharCode(byte)).join(""));
  }
  for (const tensor of Object.values(tensors)) tensor.free();
  return results;
}
