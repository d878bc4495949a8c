//! The tables behind `on::index`.
//!
//! An index function turns each object into pairs of a key and a value, such as a Pod into `(node
//! name, Pod IP)`. Handlers look up values by key. When an object changes, its new pairs replace
//! all of its old pairs at once. `watch/index.rs` writes the tables, and the `Index` extractor
//! reads them.

use std::{
    any::Any,
    collections::{BTreeMap, BTreeSet, HashMap},
    hash::Hash,
    sync::Arc,
};

use parking_lot::RwLock;

/// A [`Table`] as the watch sees it, without the user's key and value types.
pub(crate) trait AnyIndex: Any + Send + Sync {
    /// Replaces the pairs of the object that has the store key `object`. `pairs` is the
    /// `Vec<(K, V)>` that the index function returned, or `None` to take the object out.
    fn replace(&self, object: &Arc<str>, pairs: Option<Box<dyn Any + Send + Sync>>);

    /// Notes that the index function has failed for this object, until its next `replace`.
    fn note_failure(&self, object: &Arc<str>);
}

/// One index, with the user's key and value types.
pub(crate) struct Table<K, V>(pub(crate) RwLock<Rows<K, V>>);

/// The contents of a [`Table`]. An object is named by its store key, `namespace/name`.
pub(crate) struct Rows<K, V> {
    /// For each index key, the values that each object has given, by the object's store key.
    pub(crate) by_key: HashMap<K, BTreeMap<Arc<str>, Vec<V>>>,
    /// The index keys that each object has given, so that its pairs can be found and removed.
    by_object: HashMap<Arc<str>, Vec<K>>,
    /// The objects for which the index function has failed, so that their pairs are missing.
    pub(crate) failed: BTreeSet<Arc<str>>,
}

impl<K, V> Default for Table<K, V> {
    fn default() -> Self {
        Self(RwLock::new(Rows {
            by_key: HashMap::new(),
            by_object: HashMap::new(),
            failed: BTreeSet::new(),
        }))
    }
}

impl<K, V> AnyIndex for Table<K, V>
where
    K: Hash + Eq + Clone + Send + Sync + 'static,
    V: Send + Sync + 'static,
{
    fn replace(&self, object: &Arc<str>, pairs: Option<Box<dyn Any + Send + Sync>>) {
        let mut rows = self.0.write();
        rows.failed.remove(object);
        rows.remove(object);
        // The table was made for its function's return type, so the downcast succeeds.
        if let Some(pairs) = pairs
            && let Ok(pairs) = pairs.downcast::<Vec<(K, V)>>()
        {
            rows.insert(object, *pairs);
        }
    }

    fn note_failure(&self, object: &Arc<str>) {
        self.0.write().failed.insert(object.clone());
    }
}

impl<K: Hash + Eq + Clone, V> Rows<K, V> {
    fn remove(&mut self, object: &str) {
        let Some(keys) = self.by_object.remove(object) else { return };
        for key in keys {
            let Some(objects) = self.by_key.get_mut(&key) else { continue };
            objects.remove(object);
            if objects.is_empty() {
                self.by_key.remove(&key);
            }
        }
    }

    fn insert(&mut self, object: &Arc<str>, pairs: Vec<(K, V)>) {
        for (key, value) in pairs {
            self.by_object.entry(object.clone()).or_default().push(key.clone());
            let objects = self.by_key.entry(key).or_default();
            objects.entry(object.clone()).or_default().push(value);
        }
    }
}
