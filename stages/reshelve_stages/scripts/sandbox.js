// Removes sources of nondeterminism, and state that could leak from one document to the next.
// Returns a function that resets the globals and returns whether the context can be reused.
(function (now, reusesContext) {
  "use strict";
  const global = globalThis;
  const { defineProperty, freeze, getOwnPropertyDescriptor, getPrototypeOf, isExtensible } = Object;
  const { construct, deleteProperty, ownKeys } = Reflect;

  for (const name of [
    "Atomics", "FinalizationRegistry", "Promise", "SharedArrayBuffer", "WeakRef", "performance",
    "queueMicrotask",
  ]) delete global[name];
  delete Math.random;
  delete Error.prepareStackTrace;
  delete Error.stackTraceLimit;

  const NativeDate = Date;
  NativeDate.now = () => now;
  global.Date = NativeDate.prototype.constructor = new Proxy(NativeDate, freeze({
    apply: () => String(new NativeDate(now)),
    construct: (target, args, newTarget) =>
      construct(target, args.length ? args : [now], newTarget),
  }));
  if (!reusesContext) return () => false;

  const visited = new Set([global]);
  function deepFreeze(value) {
    if (Object(value) !== value || visited.has(value)) return;
    visited.add(value);
    freeze(value);
    deepFreeze(getPrototypeOf(value));
    for (const key of ownKeys(value)) {
      Object.values(getOwnPropertyDescriptor(value, key)).forEach(deepFreeze);
    }
  }

  // A frozen property blocks assignment on inheriting objects, as in `counts["constructor"] = 1`.
  const wrappedValues = [];
  const errors = [Error, RangeError, SyntaxError, TypeError];
  for (const { prototype } of [Object, Function, Array, ...errors]) {
    for (const key of prototype === Array.prototype ? ["toString"] : ownKeys(prototype)) {
      const { value, writable } = getOwnPropertyDescriptor(prototype, key);
      if (!writable) continue;
      wrappedValues.push(value);
      defineProperty(prototype, key, {
        get: () => value,
        set(newValue) {
          defineProperty(this, key, {
            value: newValue, writable: true, enumerable: true, configurable: true,
          });
        },
      });
    }
  }

  // Move the built-ins to the prototype, so that every own global property belongs to a script.
  const builtIns = {};
  Object.setPrototypeOf(global, builtIns);
  for (const key of ownKeys(global)) {
    const property = getOwnPropertyDescriptor(global, key);
    if (deleteProperty(global, key)) defineProperty(builtIns, key, property);
  }
  const permanentKeyCount = ownKeys(global).length;

  // The prototypes of these values are not reachable from any global name.
  const anonymousIntrinsics = [
    function* () {}, async function () {}, async function* () {},
    [].values(), new Map().values(), new Set().values(), ""[Symbol.iterator](), "".matchAll(/./g),
    [].values().drop(0), Iterator.from({ next() {} }), Iterator.concat?.(), (async () => {})(),
  ];
  [builtIns, wrappedValues, anonymousIntrinsics].forEach(deepFreeze);

  return function () {
    const keys = ownKeys(global);
    if (keys.length > permanentKeyCount) keys.forEach((key) => deleteProperty(global, key));
    return (keys.length === permanentKeyCount || ownKeys(global).length === permanentKeyCount)
      && isExtensible(global) && getPrototypeOf(global) === builtIns;
  };
})
