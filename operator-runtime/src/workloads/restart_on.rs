//! `restart_on`. The annotation itself is defined in core, since it is a stored format.

use std::{collections::BTreeMap, sync::Arc};

use k8s_openapi::api::core::v1::{ConfigMap, PodTemplateSpec, Secret};
use operator_core::workloads::restart_on::Source;

/// Has the pods of `template` restart when the data of a Secret or a ConfigMap changes.
///
/// It annotates the template with a digest of the data, which is salted with the object's UID. So
/// somebody who can read only the pod cannot guess a weak password, and an object that is deleted and
/// made again restarts the pods too. Pass the object as `Refs`, `apply` or `ensure` has returned it:
/// `apply` refuses a template with the digest of a Secret that has no UID.
///
/// ```
/// # use k8s_openapi::api::core::v1::{PodTemplateSpec, Secret};
/// # use operator_runtime::{prelude::*, workloads::restart_on};
/// async fn with_certificate(mut template: PodTemplateSpec, secrets: Refs<Secret>) -> Result<PodTemplateSpec> {
///     restart_on(&mut template, &secrets.require("orders-tls").await?);
///     Ok(template)
/// }
/// ```
pub fn restart_on(template: &mut PodTemplateSpec, object: &impl PodData) {
    let source = object.source();
    let annotations = template.metadata.get_or_insert_default().annotations.get_or_insert_default();
    annotations.insert(source.key(), source.value());
}

/// A `Secret` or a `ConfigMap`, for [`restart_on`].
pub trait PodData: sealed::PodData {}

impl<T: sealed::PodData> PodData for T {}

mod sealed {
    pub trait PodData {
        fn source(&self) -> super::Source<'_>;
    }
}

impl sealed::PodData for Secret {
    fn source(&self) -> Source<'_> {
        let binary = self.data.iter().flatten().map(|(key, value)| (&**key, &value.0[..]));
        let data = binary.chain(texts(&self.string_data)).collect();
        let name = self.metadata.name.as_deref().unwrap_or_default();
        Source { is_secret: true, name, uid: self.metadata.uid.as_deref(), data }
    }
}

impl sealed::PodData for ConfigMap {
    fn source(&self) -> Source<'_> {
        let binary = self.binary_data.iter().flatten().map(|(key, value)| (&**key, &value.0[..]));
        let data = binary.chain(texts(&self.data)).collect();
        let name = self.metadata.name.as_deref().unwrap_or_default();
        Source { is_secret: false, name, uid: self.metadata.uid.as_deref(), data }
    }
}

impl<T: sealed::PodData> sealed::PodData for Arc<T> {
    fn source(&self) -> Source<'_> {
        T::source(self)
    }
}

impl<T: sealed::PodData> sealed::PodData for &T {
    fn source(&self) -> Source<'_> {
        T::source(self)
    }
}

fn texts(data: &Option<BTreeMap<String, String>>) -> impl Iterator<Item = (&str, &[u8])> {
    data.iter().flatten().map(|(key, value)| (&**key, value.as_bytes()))
}
