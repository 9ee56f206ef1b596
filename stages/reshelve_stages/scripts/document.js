// The operations that document_api.py lists, and the function that runs a script for one document.
(function (setupText, script, resetGlobals) {
  "use strict";
  const setup = JSON.parse(setupText);
  const { parse, stringify } = JSON;
  const { isArray } = Array;
  const { setPrototypeOf } = Object;
  const byName = new Map(setup.fields.map((field) => [field.name, field]));
  const byLowerCase = new Map(Object.entries(setup.byLowerCase));
  let document, texts, changes, requestedTextKey;

  function throwFieldError(name, errorKey) {
    throw new TypeError(`"${name}" ${setup.complaints[errorKey]}`);
  }

  function findField(name) {
    return byName.get(name) ?? byLowerCase.get(String(name).toLowerCase());
  }

  function getValues(field) {
    const value = field && document[field.key];
    if (value == null) return [];
    if (field.holds !== "text") return field.holds === "many" ? value : [value];
    if (field.key in texts) return [texts[field.key]];
    // Python cannot be called from here. Abort, and it reruns the script with the text.
    requestedTextKey ??= field.key;
    throw undefined;
  }

  function countValues(field) {
    const value = field && document[field.key];
    return value == null ? 0 : field.holds === "many" ? value.length : 1;
  }

  function toText(name, value) {
    if (value instanceof Date) return value.toISOString();
    if (Object(value) === value && !(value instanceof String)) throwFieldError(name, "unfit");
    const text = String(value);
    return text.isWellFormed() ? text : throwFieldError(name, "broken");
  }

  function setField(name, input, shouldAppend) {
    const field = findField(name) ?? throwFieldError(name, "unknown");
    if (field.holds === "text") throwFieldError(name, "readOnly");
    const values = shouldAppend ? getValues(field).slice() : [];
    for (const value of isArray(input) ? input : [input]) {
      if (value != null) values.push(toText(name, value));
    }
    if (field.holds === "one" && values.length > 1) throwFieldError(name, "single");
    changes[field.key] = values;
    document[field.key] = field.holds === "one" ? values[0] : values;
  }

  function setFixedColumn(column, value) {
    if (value == null && (column === "name" || column === "path")) {
      throwFieldError(column, "needed");
    }
    document[column] = value == null ? null : toText(column, value);
    changes[column] = [document[column]];
  }

  const operations = {
    get: (column) => () => document[column],
    set: (column) => (value) => setFixedColumn(column, value),
    getDate: (column) => () => document[column] == null ? null : new Date(document[column]),
    setDate: (column) => (value) =>
      setFixedColumn(column, typeof value === "number" ? new Date(value) : value),
    content: () => () => getValues(findField(setup.content))[0] ?? null,
    names: () => () => setup.fields.filter(countValues).map((field) => field.name),
    first: () => (name) => getValues(findField(name))[0] ?? null,
    all: () => (name) => getValues(findField(name)).slice(),
    has: () => (name) => countValues(findField(name)) > 0,
    count: () => (name) => countValues(findField(name)),
    replace: () => (name, value) => setField(name, value),
    replaceAll: () => (name, values) => setField(name, values),
    append: () => (name, values) => setField(name, values, true),
    remove: () => (name, value) => {
      const field = findField(name);
      if (!countValues(field)) return;
      setField(
        name,
        typeof value === "string" ? getValues(field).filter((item) => item !== value) : null,
      );
    },
  };
  const methods = {};
  for (const [name, [operation, column]] of Object.entries(setup.methods)) {
    methods[name] = Object.freeze(operations[operation](column));
  }
  Object.freeze(methods);

  return function (documentText, textsText) {
    document = parse(documentText);
    texts = parse(textsText);
    changes = { __proto__: null };
    requestedTextKey = undefined;
    let result;
    try {
      result = script({ __proto__: methods }, setup.job, setup.run, true)();
    } catch (error) {
      if (!requestedTextKey) throw error;
    }
    // A null prototype isolates `reply` from additions to Array.prototype, such as toJSON.
    const reply = setPrototypeOf([], null);
    const appendReply = (key, value) => {
      reply[reply.length] = key;
      reply[reply.length] = typeof value === "string" ? value : null;
    };
    if (requestedTextKey) appendReply(setup.wantsText, requestedTextKey);
    if (result === false || result === "false") appendReply(setup.skip);
    for (const key in changes) {
      for (let index = 0; index === 0 || index < changes[key].length; index++) {
        appendReply(key, changes[key][index]);
      }
    }
    reply[reply.length] = resetGlobals();
    return stringify(reply);
  };
})
