//! The [`Index`] extractor, and the traits from which `on::index` gets the types of its keys and
//! values.
//!
//! The watch calls the index function whenever an object changes, and puts the pairs that it
//! returns into a [`Table`]. An `Index` only reads that table.

use std::{
    any::{Any, TypeId},
    borrow::Borrow,
    collections::{BTreeMap, HashMap},
    hash::Hash,
    sync::{Arc, Weak},
};

use parking_lot::RwLockReadGuard;

use super::{Context, Extract, Needs};
use crate::{
    cluster::{Cluster, Resource},
    error::short_name,
    handler::{Omissions, Secrets, undeclared},
    plan_mode,
    store::{AnyIndex, ResourceIndex, Rows, Table},
};

/// Reads the index that an `on::index` function keeps. The index is filled before the handler runs.
///
/// ```
/// # use operator_runtime::prelude::*;
/// # use k8s_openapi::api::core::v1::{Node, Pod};
/// #[on::index]
/// async fn pods_by_node(pod: &Pod) -> Option<(String, String)> {
///     Some((pod.spec.as_ref()?.node_name.clone()?, pod.name_any()))
/// }
///
/// #[on::timer(interval = "1m")]
/// async fn census(node: &Node, pods: Index<pods_by_node>) {
///     tracing::info!("runs {:?}", pods.get(&node.name_any()));
/// }
///
/// // In a unit test:
/// let pods: Index<pods_by_node> = [("node-1".to_owned(), "web".to_owned())].into_iter().collect();
/// assert_eq!(pods.get("node-1"), ["web"]);
/// ```
pub struct Index<F: IndexFn> {
    table: Arc<Table<F::Key, F::Value>>,
    /// The watch that fills the table; `None` in a unit test.
    watch: Option<(Arc<Cluster>, ResourceIndex)>,
    /// Notes the secret values behind each key and value that is read. `None` if the indexed kind
    /// has no secret fields.
    secret_source: Option<SecretSource>,
    /// A read that may lack some object's pairs is noted here, so that `Children::sync` does not
    /// prune.
    omissions: Weak<Omissions>,
}

/// The kind that an index is made from, if that kind has secret fields. A key or a value may be a
/// password, so the call counts as having read the objects that the key or value came from.
#[derive(Clone)]
struct SecretSource {
    cluster: Arc<Cluster>,
    resource: ResourceIndex,
    /// Where the secret values are noted. The pointer is weak, because a handler may keep the index
    /// in a `State<T>` after its call has ended.
    secrets: Weak<Secrets>,
}

impl SecretSource {
    /// The source of the index whose type is `index`, or `None` if its kind has no secret fields.
    fn of(context: &Context, index: TypeId) -> Option<Self> {
        let secret_indexes = &context.call.readable.secret_indexes;
        let (_, indexed_kind) = secret_indexes.iter().find(|(id, _)| *id == index)?;
        // Neither lookup fails: a call that has an index has a cluster, which watches that kind.
        let cluster = context.cluster().ok()?.clone();
        let resource = cluster.resource(indexed_kind)?.index;
        Some(Self { cluster, resource, secrets: Arc::downgrade(context.secrets()) })
    }

    /// Notes that the call has read these objects, so that their secret values are scrubbed from
    /// its errors.
    fn note<'a>(&self, object_keys: impl Iterator<Item = &'a Arc<str>>) {
        let secrets = self.secrets.upgrade();
        // Once the call has ended, only the command `plan` still has to hide the values in its
        // output.
        if secrets.is_none() && !plan_mode::is_on() {
            return;
        }
        let resource = &self.cluster.resources[self.resource];
        for key in object_keys {
            if let Some(object) = resource.store.get(key).and_then(|entry| entry.present()) {
                match &secrets {
                    Some(secrets) => secrets.note(&resource.rules.secrecy, &object.json.text()),
                    None => plan_mode::note_secrets(&resource.rules.secrecy, &object.json.text()),
                }
            }
        }
    }
}

impl<F: IndexFn> Index<F> {
    /// Locks the table for a read. If the index function has failed for some object, the read is
    /// noted as incomplete whatever its key, since that object could have had any key.
    fn rows(&self) -> RwLockReadGuard<'_, Rows<F::Key, F::Value>> {
        let watch = self.watch.as_ref().map(|(cluster, index)| &cluster.resources[*index]);
        let missing = watch.and_then(Resource::omission_if_missing);
        let rows = self.table.0.read();
        if let Some(omissions) = self.omissions.upgrade() {
            let left_out = rows.failed.first().map(|key| {
                let name = key.trim_start_matches('/');
                format!("the index `{}` has failed for {name}", short_name::<F>())
            });
            omissions.note_read::<Self>(missing.or(left_out));
        }
        rows
    }

    /// The values under a key, ordered by the name of the object that each came from.
    pub fn get<Q: Hash + Eq + ?Sized>(&self, key: &Q) -> Vec<F::Value>
    where
        F::Key: Borrow<Q>,
    {
        let rows = self.rows();
        let Some(by_object) = rows.by_key.get(key) else { return Vec::new() };
        if let Some(source) = &self.secret_source {
            source.note(by_object.keys());
        }
        by_object.values().flatten().cloned().collect()
    }

    /// Whether any object has this key.
    pub fn contains<Q: Hash + Eq + ?Sized>(&self, key: &Q) -> bool
    where
        F::Key: Borrow<Q>,
    {
        self.rows().by_key.contains_key(key)
    }

    /// Every key, in no order.
    pub fn keys(&self) -> Vec<F::Key> {
        let rows = self.rows();
        if let Some(source) = &self.secret_source {
            source.note(rows.by_key.values().flat_map(BTreeMap::keys));
        }
        rows.by_key.keys().cloned().collect()
    }

    /// How many keys there are.
    pub fn len(&self) -> usize {
        self.rows().by_key.len()
    }

    /// Whether there is no key.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }
}

impl<F: IndexFn> Clone for Index<F> {
    fn clone(&self) -> Self {
        Self {
            table: self.table.clone(),
            watch: self.watch.clone(),
            secret_source: self.secret_source.clone(),
            omissions: self.omissions.clone(),
        }
    }
}

impl<F: IndexFn> Default for Index<F> {
    fn default() -> Self {
        Self { table: Arc::default(), watch: None, secret_source: None, omissions: Weak::new() }
    }
}

/// For a unit test: an index of the given pairs.
impl<F: IndexFn> FromIterator<(F::Key, F::Value)> for Index<F> {
    fn from_iter<I: IntoIterator<Item = (F::Key, F::Value)>>(pairs: I) -> Self {
        let index = Self::default();
        let pairs: Vec<_> = pairs.into_iter().collect();
        // All pairs count as coming from one object, whose key is empty.
        index.table.replace(&"".into(), Some(Box::new(pairs)));
        index
    }
}

impl<F: IndexFn> Extract for Index<F> {
    fn declare(needs: &mut Needs) {
        needs.indexes.push((TypeId::of::<F>(), short_name::<F>()));
    }

    fn extract(context: &Context) -> anyhow::Result<Self> {
        let cluster = context.cluster()?;
        let erased: Arc<dyn Any + Send + Sync> =
            cluster.indexes.get(&TypeId::of::<F>()).cloned().ok_or_else(|| undeclared("Index"))?;
        let table = erased.downcast().map_err(|_| undeclared("Index"))?;
        let mut watches = cluster.resources.iter();
        let watch = watches.find(|watch| watch.index_types.contains(&TypeId::of::<F>()));
        Ok(Self {
            table,
            watch: watch.map(|watch| (cluster.clone(), watch.index)),
            secret_source: SecretSource::of(context, TypeId::of::<F>()),
            omissions: context.omissions(),
        })
    }
}

/// The type that `on::index` declares beside its function.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not an index",
    note = "name a function that has `#[on::index]`"
)]
#[doc(hidden)]
pub trait IndexFn: 'static {
    type Key: Hash + Eq + Clone + Send + Sync + 'static;
    type Value: Clone + Send + Sync + 'static;
}

/// What an `on::index` function may return.
#[diagnostic::on_unimplemented(
    message = "an index cannot be made from `{Self}`",
    note = "return a `(key, value)` pair, or an `Option`, `Vec`, map or `Result` of them"
)]
#[doc(hidden)]
pub trait Entries {
    type Key: Hash + Eq + Clone + Send + Sync + 'static;
    type Value: Clone + Send + Sync + 'static;

    /// The key-value pairs to put into the index, or `None` if the function has returned an error.
    fn into_pairs(self) -> Option<Vec<(Self::Key, Self::Value)>>;
}

/// Implements [`Entries`] for each `type => function that turns the type into pairs`.
macro_rules! entries {
    ($($shape:ty => $pairs:expr;)*) => {$(
        #[diagnostic::do_not_recommend]
        impl<K, V> Entries for $shape
        where
            K: Hash + Eq + Clone + Send + Sync + 'static,
            V: Clone + Send + Sync + 'static,
        {
            type Key = K;
            type Value = V;

            fn into_pairs(self) -> Option<Vec<(K, V)>> {
                Some($pairs(self))
            }
        }
    )*};
}

entries! {
    (K, V) => |pair| vec![pair];
    Option<(K, V)> => Vec::from_iter;
    Vec<(K, V)> => Vec::from_iter;
    HashMap<K, V> => Vec::from_iter;
    BTreeMap<K, V> => Vec::from_iter;
}

#[diagnostic::do_not_recommend]
impl<T: Entries, E> Entries for Result<T, E> {
    type Key = T::Key;
    type Value = T::Value;

    fn into_pairs(self) -> Option<Vec<(T::Key, T::Value)>> {
        self.ok()?.into_pairs()
    }
}
