// A list that the browser tab keeps through a reload.

/** Only the last `most` items are kept. */
export function tabList(key, most) {
  return {
    items: read(key),
    store(items) {
      this.items = items.slice(-most);
      try {
        sessionStorage.setItem(key, JSON.stringify(this.items));
      } catch {
        // Storage is full or switched off: the list lasts until the page is reloaded.
      }
    },
  };
}

function read(key) {
  try {
    return [...JSON.parse(sessionStorage.getItem(key))];
  } catch {
    return [];
  }
}
