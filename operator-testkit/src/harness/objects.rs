//! The methods of [`Harness`] with which a test applies objects, reads them and waits for them.

use std::{any::TypeId, time::Duration};

use k8s_openapi::api::core::v1::Event;
use kube::{
    Api, Resource,
    api::{DynamicObject, GroupVersionKind},
    core::ClusterResourceScope,
    discovery::{Scope, pinned_kind},
};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::Value;

use super::{Harness, manifest};
use crate::{Error, Objects, error::Doing, until_within};

/// How long `apply` waits for the API server to serve an object's kind.
const DISCOVERY_TIMEOUT: Duration = Duration::from_secs(15);

/// The fields that say where an object belongs.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Header {
    api_version: String,
    kind: String,
    metadata: HeaderMetadata,
}

#[derive(Deserialize)]
struct HeaderMetadata {
    name: String,
    namespace: Option<String>,
}

/// The path of the objects of a type, in `namespace` if they are namespaced.
pub(super) fn collection_path<K: Resource<DynamicType = ()> + 'static>(namespace: &str) -> String {
    let is_cluster_scoped = TypeId::of::<K::Scope>() == TypeId::of::<ClusterResourceScope>();
    K::url_path(&(), if is_cluster_scoped { None } else { Some(namespace) })
}

impl Harness {
    /// The objects of a type as JSON, in the test's namespace if they are namespaced.
    pub fn objects<K: Resource<DynamicType = ()> + 'static>(&self) -> Objects {
        Objects::new(self.client(), collection_path::<K>(self.namespace()))
    }

    /// Creates or updates each object of a YAML or JSON text, in the test's namespace. It reads the
    /// values as kubectl does, so `0440` is octal, and a `List` stands for its items.
    ///
    /// # Errors
    /// If the text is not YAML, an object names another namespace, or the server refuses one.
    pub async fn apply(&self, yaml: &str) -> Result<(), Error> {
        for object in manifest::objects(yaml)? {
            self.collection_of(&object).await?.apply(object).await?;
        }
        Ok(())
    }

    /// The collection that `object` belongs in, which is found through discovery.
    pub(super) async fn collection_of(&self, object: &Value) -> Result<Objects, Error> {
        let Header { api_version, kind, metadata } =
            Header::deserialize(object).doing("read the object")?;
        if metadata.namespace.is_some_and(|named| named != self.namespace) {
            return Err(Error::Other(format!(
                "{kind} {} names a namespace; leave that out, and it goes into the test's own",
                metadata.name
            )));
        }

        // Retry the discovery: the previous YAML document may have been this kind's CRD, and
        // discovery shows a new kind only a moment after its CRD is stored.
        let (group, version) = api_version.split_once('/').unwrap_or(("", &api_version));
        let wanted = GroupVersionKind::gvk(group, version, &kind);
        let what = format!("{api_version} {kind} to be served");
        let (resource, capabilities) = until_within(DISCOVERY_TIMEOUT, &what, async || {
            pinned_kind(&self.client, &wanted).await.ok()
        })
        .await?;

        let namespace = match capabilities.scope {
            Scope::Namespaced => Some(self.namespace()),
            Scope::Cluster => None,
        };
        Ok(Objects::new(self.client(), DynamicObject::url_path(&resource, namespace)))
    }

    /// Reads an object.
    ///
    /// # Errors
    /// If there is none of that name, or it does not decode.
    pub async fn get<K: Resource<DynamicType = ()> + DeserializeOwned + 'static>(
        &self,
        name: &str,
    ) -> Result<K, Error> {
        let Some(object) = self.objects::<K>().get(name).await? else {
            return Err(self.failure(format!("there is no {} {name}", K::kind(&())), &[]));
        };
        serde_json::from_value(object).doing(format_args!("decode {} {name}", K::kind(&())))
    }

    /// Waits until the object exists and `holds` is true of it.
    ///
    /// # Errors
    /// When the time is up. The text shows the object, the record of its handlers' progress, and
    /// the end of the operator's log.
    pub async fn until<K: Resource<DynamicType = ()> + DeserializeOwned + 'static>(
        &self,
        name: &str,
        holds: impl Fn(&K) -> bool,
    ) -> Result<K, Error> {
        self.wait::<K, _>(name, "to be as the test expects", |object| {
            let decoded = serde_json::from_value(object?).ok()?;
            if holds(&decoded) { Some(decoded) } else { None }
        })
        .await
    }

    /// Waits until there is no object of that name.
    ///
    /// # Errors
    /// As [`until`](Self::until).
    pub async fn until_gone<K: Resource<DynamicType = ()> + 'static>(
        &self,
        name: &str,
    ) -> Result<(), Error> {
        self.wait::<K, _>(name, "to be gone", |object| object.is_none().then_some(())).await
    }

    /// Reads the object again and again, until `check` returns `Some`. `check` gets `None` while
    /// the object does not exist. `state` says in the error what was waited for, as in "to be
    /// gone".
    async fn wait<K: Resource<DynamicType = ()> + 'static, T>(
        &self,
        name: &str,
        state: &str,
        check: impl Fn(Option<Value>) -> Option<T>,
    ) -> Result<T, Error> {
        let objects = self.objects::<K>();
        let what = format!("{} {name} {state}", K::kind(&()));
        let waited =
            until_within(self.patience, &what, async || check(objects.get(name).await.ok()?)).await;
        self.check_always().await?;
        let Err(timeout) = waited else { return waited };
        match objects.get(name).await? {
            Some(object) => Err(self.failure(timeout, &[object])),
            None => Err(self.failure(format!("{timeout}; it does not exist"), &[])),
        }
    }

    /// The Events in the test's namespace, oldest first.
    ///
    /// # Errors
    /// If the server refuses.
    pub async fn events(&self) -> Result<Vec<Event>, Error> {
        let mut events = Api::<Event>::namespaced(self.client(), &self.namespace)
            .list(&Default::default())
            .await?
            .items;
        // An Event's timestamps may be only in whole seconds, so sort by the order of the writes.
        events.sort_by_key(|event| {
            event.metadata.resource_version.as_ref().and_then(|version| version.parse::<u64>().ok())
        });
        Ok(events)
    }
}
