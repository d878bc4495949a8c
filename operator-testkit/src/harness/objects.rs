//! What a test does to objects, and how it waits for them.

use std::any::TypeId;

use k8s_openapi::api::core::v1::Event;
use kube::{
    Api, Resource,
    api::{DynamicObject, GroupVersionKind},
    core::ClusterResourceScope,
    discovery::{Scope, pinned_kind},
};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::Harness;
use crate::{Error, Objects, error::Doing, until_within};

impl Harness {
    /// The objects of a type as JSON, in the test's namespace if they are namespaced.
    pub fn objects<K: Resource<DynamicType = ()> + 'static>(&self) -> Objects {
        let is_namespaced = TypeId::of::<K::Scope>() != TypeId::of::<ClusterResourceScope>();
        Objects::new(self.client(), K::url_path(&(), is_namespaced.then_some(&self.namespace)))
    }

    /// Creates or updates each object of a YAML or JSON text, in the test's namespace.
    ///
    /// # Errors
    /// If the text is not YAML, an object names another namespace, or the server refuses one.
    pub async fn apply(&self, yaml: &str) -> Result<(), Error> {
        let documents: Vec<Value> = serde_saphyr::from_multiple(yaml).doing("read the YAML")?;
        for object in documents.into_iter().filter(|object| !object.is_null()) {
            let (Some(api_version), Some(kind), Some(name)) = (
                object["apiVersion"].as_str(),
                object["kind"].as_str(),
                object["metadata"]["name"].as_str(),
            ) else {
                let why = "each object needs an apiVersion, a kind and a metadata.name";
                return Err(Error::Other(why.into()));
            };
            if object["metadata"]["namespace"].as_str().is_some_and(|named| named != self.namespace)
            {
                return Err(Error::Other(format!(
                    "{kind} {name} names a namespace; leave that out, and it goes into the test's \
                     own"
                )));
            }
            let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
            let wanted = GroupVersionKind::gvk(group, version, kind);
            // Wait for discovery, since the previous document may have been this kind's CRD.
            let what = format!("{api_version} {kind} to be served");
            let discover = async || pinned_kind(&self.client, &wanted).await.ok();
            let (resource, abilities) = until_within(super::CRD_TIMEOUT, &what, discover).await?;
            let namespace =
                (abilities.scope == Scope::Namespaced).then_some(self.namespace.as_str());
            Objects::new(self.client(), DynamicObject::url_path(&resource, namespace))
                .apply(object)
                .await?;
        }
        Ok(())
    }

    /// Reads an object.
    ///
    /// # Errors
    /// If there is none of that name, or it does not decode.
    pub async fn get<K: Resource<DynamicType = ()> + DeserializeOwned + 'static>(
        &self,
        name: &str,
    ) -> Result<K, Error> {
        let object = self.objects::<K>().get(name).await?;
        let object = object
            .ok_or_else(|| self.failure(format!("there is no {} {name}", K::kind(&())), &[]))?;
        serde_json::from_value(object).doing(format_args!("decode {} {name}", K::kind(&())))
    }

    /// Waits until the object exists and `holds`.
    ///
    /// # Errors
    /// When the time is up. The text shows the object, its record and the end of the operator's
    /// log.
    pub async fn until<K: Resource<DynamicType = ()> + DeserializeOwned + 'static>(
        &self,
        name: &str,
        holds: impl Fn(&K) -> bool,
    ) -> Result<K, Error> {
        let check = |object: Option<Value>| serde_json::from_value(object?).ok().filter(&holds);
        self.wait::<K, _>(name, "to be as the test expects", check).await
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

    async fn wait<K: Resource<DynamicType = ()> + 'static, T>(
        &self,
        name: &str,
        state: &str,
        check: impl Fn(Option<Value>) -> Option<T>,
    ) -> Result<T, Error> {
        let (objects, what) = (self.objects::<K>(), format!("{} {name} {state}", K::kind(&())));
        match until_within(self.patience, &what, async || check(objects.get(name).await.ok()?))
            .await
        {
            Ok(found) => Ok(found),
            Err(error) => Err(match objects.get(name).await? {
                Some(object) => self.failure(error, &[object]),
                None => self.failure(format!("{error}; it does not exist"), &[]),
            }),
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
        events.sort_by_key(|event| {
            event.metadata.resource_version.as_ref().and_then(|version| version.parse::<u64>().ok())
        });
        Ok(events)
    }
}
