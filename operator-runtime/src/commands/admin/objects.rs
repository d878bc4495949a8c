//! Finds the objects that a command applies to.
//!
//! A command's *target* is its argument, written as for kubectl: `KIND` for all objects of a kind,
//! or `KIND/NAME` for one object. With no target, a command applies to all of its resources.
//! Objects are looked for in the namespaces that the operator would watch with the same flags.

use std::{collections::BTreeSet, fmt};

use operator_core::{
    client::{self, Discovered, Pages, Selection},
    failure::Failure,
    json::raw::RawObject,
    object::Object,
    resource::{ResourceId, Served},
};

use super::{CommandContext, cannot, progress};
use crate::{Error, config::Namespaces};

/// A line of progress is printed each time that this many more objects have been listed.
const PROGRESS_EVERY: usize = 2000;

/// A resource that the cluster serves, and that a command applies to.
pub(super) struct TargetResource {
    pub(super) id: ResourceId,
    /// What discovery says about the resource.
    pub(super) served: Served,
    /// The `NAME` of a target `KIND/NAME`. `None` stands for all objects of the resource.
    pub(super) object_name: Option<String>,
}

impl TargetResource {
    /// Whether `kind` names this resource, as `databases`, `Database`, `db`,
    /// `databases.example.com` or `databases.v1.example.com` would.
    fn is_called(&self, kind: &str) -> bool {
        match kind.split_once('.') {
            Some((name, group)) => self.has_name(name) && self.is_in_group(group),
            None => self.has_name(kind),
        }
    }

    fn has_name(&self, name: &str) -> bool {
        self.id.plural.eq_ignore_ascii_case(name)
            || self.served.kind.eq_ignore_ascii_case(name)
            || self.served.short_names.iter().any(|short| short.eq_ignore_ascii_case(name))
    }

    fn is_in_group(&self, group: &str) -> bool {
        group == self.id.group || group == format!("{}.{}", self.id.version, self.id.group)
    }

    /// The JSON of a listed object, with the `apiVersion` and `kind` that a list may leave out.
    pub(super) fn json(&self, object: &RawObject<'_>) -> Vec<u8> {
        object.compact(&self.id.api_version(), &self.served.kind)
    }

    pub(super) fn parse(&self, object: &RawObject<'_>) -> Object {
        Object::parse(&self.json(object))
    }
}

/// A resource that the operator needs, and that the cluster does not serve in the handlers' version.
pub(super) struct Unserved<'a> {
    pub(super) id: &'a ResourceId,
    /// Why discovery did not find the resource.
    why: String,
    /// Another version in which the resource is served, if any. The resource may then have objects,
    /// which the handlers cannot read.
    pub(super) other_version: Option<String>,
}

impl fmt::Display for Unserved<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.other_version {
            Some(version) => {
                write!(out, "{}, which is served as {version} and not {}", self.id, self.id.version)
            }
            None => write!(out, "{}, since {}", self.id, self.why),
        }
    }
}

/// Whether the user named a single object as `KIND/NAME`. `resources` is what
/// [`CommandContext::target_resources`] returned for the user's target.
pub(super) fn is_one_object(resources: &[TargetResource]) -> bool {
    resources.iter().any(|resource| resource.object_name.is_some())
}

/// `kind/name`, in the form that kubectl accepts.
pub(super) fn kind_and_name(object: &Object) -> String {
    // `TargetResource::parse` and the store both give every object its kind.
    let kind = object.kind().unwrap_or_default();
    format!("{}/{}", kind.to_lowercase(), object.name())
}

/// A command's target, split into its parts.
struct Target<'a> {
    kind: &'a str,
    name: Option<&'a str>,
}

impl<'a> Target<'a> {
    fn parse(target: &'a str) -> Result<Self, Error> {
        let Some((kind, name)) = target.split_once('/') else {
            return Ok(Self { kind: target, name: None });
        };
        // The name goes into a field selector, where `,`, `=` and `\` have a meaning.
        if name.is_empty() || name.contains(['/', ',', '=', '\\']) {
            return Err(Error::setup(
                "name an object as KIND/NAME, like database/orders, and its namespace with -n",
            ));
        }
        Ok(Self { kind, name: Some(name) })
    }
}

impl CommandContext {
    /// The resources that the operator has handlers for, without those that it only reads.
    pub(super) fn handled_resources(&self) -> Vec<&ResourceId> {
        self.registry.specs().filter(|spec| spec.is_handled()).map(|spec| &spec.id).collect()
    }

    /// The `candidates` that the cluster serves and that match `target`. It is an error if a target
    /// is given and no candidate matches.
    pub(super) async fn target_resources(
        &self,
        candidates: Vec<&ResourceId>,
        target: Option<&str>,
    ) -> Result<Vec<TargetResource>, Error> {
        let Some(target) = target else {
            return self.served_among(candidates).await;
        };
        let Target { kind, name } = Target::parse(target)?;
        let mut resources = self.served_among(candidates).await?;
        if resources.is_empty() {
            return Err(Error::Setup(format!(
                "this operator handles no {kind:?} in this cluster, which serves none of its \
                 resources; install their CRDs"
            )));
        }
        let served: Vec<_> = resources.iter().map(|resource| resource.id.to_string()).collect();
        resources.retain(|resource| resource.is_called(kind));
        if resources.is_empty() {
            return Err(Error::Setup(format!(
                "this operator handles no {kind:?} in this cluster; it handles: {}",
                served.join(", ")
            )));
        }
        for resource in &mut resources {
            resource.object_name = name.map(str::to_owned);
        }
        Ok(resources)
    }

    /// Looks each candidate up in discovery. A candidate that is not served is left out, with a
    /// message.
    async fn served_among(
        &self,
        candidates: Vec<&ResourceId>,
    ) -> Result<Vec<TargetResource>, Error> {
        let mut resources = Vec::new();
        for id in candidates {
            let discovered = client::discover(&self.api, id).await;
            match discovered.map_err(cannot(format!("look up {id}")))? {
                Discovered::Served(served) => {
                    resources.push(TargetResource { id: id.clone(), served, object_name: None });
                }
                Discovered::Missing(why) => progress(format!("leaving out {id}: {why}")),
            }
        }
        Ok(resources)
    }

    /// The `candidates` that the cluster does not serve in the handlers' version, and that
    /// [`target_resources`](Self::target_resources) therefore leaves out. An optional resource is
    /// returned only if it is served in another version, since it is no problem if it is absent.
    pub(super) async fn unserved_among<'a>(
        &self,
        candidates: impl IntoIterator<Item = &'a ResourceId>,
    ) -> Result<Vec<Unserved<'a>>, Error> {
        let mut unserved = Vec::new();
        for id in BTreeSet::from_iter(candidates) {
            let action = format!("look up {id}");
            let discovered = client::discover(&self.api, id).await.map_err(cannot(&action))?;
            let Discovered::Missing(why) = discovered else { continue };
            let other_version =
                client::other_version(&self.api, id).await.map_err(cannot(&action))?;
            if other_version.is_some() || !self.config.optional.contains(id) {
                unserved.push(Unserved { id, why, other_version });
            }
        }
        Ok(unserved)
    }

    /// Lists the targeted objects of `resource`, and calls `visit` for each. Only one page of the
    /// list is in memory at a time.
    pub(super) async fn for_each_object(
        &self,
        resource: &TargetResource,
        visit: impl FnMut(&RawObject<'_>),
    ) -> Result<(), Error> {
        let field_selector = match &resource.object_name {
            Some(name) => format!("metadata.name={name}"),
            None => String::new(),
        };
        let selection = Selection::by_fields(field_selector);
        let listed = self.for_each_selected(resource, self.namespaces().await?, &selection, visit);
        listed.await.map_err(cannot(format!("list {}", resource.id)))
    }

    /// Like [`for_each_object`](Self::for_each_object), with other namespaces or selectors.
    pub(super) async fn for_each_selected(
        &self,
        resource: &TargetResource,
        namespaces: &Namespaces,
        selection: &Selection,
        mut visit: impl FnMut(&RawObject<'_>),
    ) -> Result<(), Failure> {
        let mut visited = 0;
        for namespace in namespaces.to_list(resource.served.namespaced) {
            let mut pages = Pages::new(resource.id.collection_path(namespace), selection.clone());
            while let Some(page) = pages.fetch(&self.api).await? {
                for object in pages.read(&page)? {
                    visit(&object);
                    visited += 1;
                    if visited % PROGRESS_EVERY == 0 {
                        progress(format!("read {visited} {}", resource.id));
                    }
                }
            }
        }
        Ok(())
    }

    /// The object that `target` names, with its resource. It is an error if `target` is only a
    /// kind, or if there is not exactly one such object.
    pub(super) async fn find_one_object(
        &self,
        resources: &[TargetResource],
        target: &str,
    ) -> Result<(ResourceId, Object), Error> {
        let mut found = Vec::new();
        for resource in resources {
            if resource.object_name.is_none() {
                return Err(Error::Setup(format!("name one object, like {target}/NAME")));
            }
            self.for_each_object(resource, |object| {
                found.push((resource.id.clone(), resource.parse(object)));
            })
            .await?;
        }
        if found.len() > 1 {
            let mut places = Vec::new();
            for (id, object) in &found {
                // Two cluster-scoped objects have no namespaces to tell them apart. Their kinds
                // must be in different API groups, so the message names each resource.
                places.push(match object.namespace() {
                    Some(namespace) => namespace.to_owned(),
                    None => id.to_string(),
                });
            }
            return Err(Error::Setup(format!(
                "there is a {target} in each of {}; pick one with -n",
                places.join(", ")
            )));
        }
        found.pop().ok_or_else(|| self.not_found(target))
    }

    /// The error for a `target` that names no object. It says where the command has looked.
    pub(super) fn not_found(&self, target: &str) -> Error {
        let filter = &self.config.namespaces;
        Error::Setup(match filter.fixed() {
            Some(Namespaces::All) => format!("there is no {target} in any namespace"),
            Some(_) => format!("there is no {target} in {filter}"),
            None => format!("there is no {target} in the scope ({filter})"),
        })
    }
}
