//! The tables behind `on::index`.

use std::{
    any::Any,
    collections::{BTreeMap, HashMap},
    hash::Hash,
    sync::Arc,
};

use parking_lot::RwLock;

/// An index, whatever its types.
pub(crate) trait AnyIndex: Any + Send + Sync {
    /// Replaces what one object contributes with a `Vec` of pairs, or with nothing.
    fn replace(&self, object: &Arc<str>, pairs: Option<Box<dyn Any + Send + Sync>>);
}

pub(crate) struct Table<K, V>(pub(crate) RwLock<Rows<K, V>>);

impl<K, V> Default for Table<K, V> {
    fn default() -> Self {
        Self(RwLock::new(Rows { by_key: HashMap::new(), by_object: HashMap::new() }))
    }
}

impl<K: Hash + Eq + Clone + Send + Sync + 'static, V: Send + Sync + 'static> AnyIndex
    for Table<K, V>
{
    fn replace(&self, object: &Arc<str>, pairs: Option<Box<dyn Any + Send + Sync>>) {
        let Rows { by_key, by_object } = &mut *self.0.write();
        for key in by_object.remove(object).unwrap_or_default() {
            let Some(objects) = by_key.get_mut(&key) else { continue };
            if objects.remove(object).is_some() && objects.is_empty() {
                by_key.remove(&key);
            }
        }
        let Some(Ok(pairs)) = pairs.map(|pairs| pairs.downcast::<Vec<(K, V)>>()) else { return };
        for (key, value) in *pairs {
            by_object.entry(object.clone()).or_default().push(key.clone());
            by_key.entry(key).or_default().entry(object.clone()).or_default().push(value);
        }
    }
}

pub(crate) struct Rows<K, V> {
    pub(crate) by_key: HashMap<K, BTreeMap<Arc<str>, Vec<V>>>,
    by_object: HashMap<Arc<str>, Vec<K>>,
}
