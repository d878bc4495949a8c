//! Finds the objects that a command applies to.

use operator_core::{
    client::{self, Discovered, Pages, Selection},
    json::raw::RawObject,
    object::Object,
    resource::{ResourceId, Served},
};

use super::{CommandContext, cannot, progress};
use crate::{Error, config::Namespaces};

const PROGRESS_EVERY: usize = 2000;

/// A served resource, and the object name that the user gave, if any.
pub(super) struct Scope {
    pub(super) id: ResourceId,
    pub(super) served: Served,
    pub(super) name: Option<String>,
}

impl Scope {
    fn is_called(&self, kind: &str) -> bool {
        let (short, group) =
            kind.split_once('.').map_or((kind, None), |(short, group)| (short, Some(group)));
        let mut names =
            [&self.id.plural, &self.served.kind].into_iter().chain(&self.served.short_names);
        let is_its = |group: &str| {
            group == self.id.group || group == format!("{}.{}", self.id.version, self.id.group)
        };
        names.any(|name| name.eq_ignore_ascii_case(short)) && group.is_none_or(is_its)
    }

    pub(super) fn json(&self, object: &RawObject<'_>) -> Vec<u8> {
        object.compact(&self.id.api_version(), &self.served.kind)
    }

    pub(super) fn parse(&self, object: &RawObject<'_>) -> Object {
        Object::parse(&self.json(object))
    }
}

/// `kind/name`, in the form that kubectl accepts.
pub(super) fn label(object: &Object) -> String {
    format!("{}/{}", object.kind().unwrap_or_default().to_lowercase(), object.name())
}

impl CommandContext {
    /// The `resources` that the cluster serves and that match `target` (`KIND` or `KIND/NAME`).
    pub(super) async fn scopes(
        &self,
        resources: Vec<&ResourceId>,
        target: Option<&str>,
    ) -> Result<Vec<Scope>, Error> {
        let (kind, name) = match target.map(|target| target.split_once('/').ok_or(target)) {
            Some(Ok((kind, name))) => (Some(kind), Some(name.to_owned())),
            Some(Err(kind)) => (Some(kind), None),
            None => (None, None),
        };
        if name.as_ref().is_some_and(|name| name.is_empty() || name.contains(['/', ',', '=', '\\']))
        {
            let usage =
                "name an object as KIND/NAME, like database/orders, and its namespace with -n";
            return Err(Error::setup(usage));
        }
        let mut scopes = Vec::new();
        for id in resources {
            match client::discover(&self.api, id).await.map_err(cannot(format!("look up {id}")))? {
                Discovered::Served(served) => {
                    scopes.push(Scope { id: id.clone(), served, name: name.clone() })
                }
                Discovered::Missing(why) => progress(format!("leaving out {id}: {why}")),
            }
        }
        let Some(kind) = kind else { return Ok(scopes) };
        if scopes.is_empty() {
            return Err(Error::Setup(format!(
                "this operator handles no {kind:?} in this cluster, which serves none of its \
                 resources; install their CRDs"
            )));
        }
        let known: Vec<_> = scopes.iter().map(|scope| scope.id.to_string()).collect();
        scopes.retain(|scope| scope.is_called(kind));
        if scopes.is_empty() {
            return Err(Error::Setup(format!(
                "this operator handles no {kind:?} in this cluster; it handles: {}",
                known.join(", ")
            )));
        }
        Ok(scopes)
    }

    /// Lists the objects a page at a time, and calls `visit` for each.
    pub(super) async fn each(
        &self,
        scope: &Scope,
        mut visit: impl FnMut(&RawObject<'_>),
    ) -> Result<(), Error> {
        let mut seen = 0;
        let listing = format!("list {}", scope.id);
        for namespace in self.namespaces().await?.to_list(scope.served.namespaced) {
            let fields =
                scope.name.as_ref().map(|name| format!("metadata.name={name}")).unwrap_or_default();
            let mut pages =
                Pages::new(scope.id.collection_path(namespace), Selection::by_fields(fields));
            while let Some(body) = pages.fetch(&self.api).await.map_err(cannot(&listing))? {
                for object in pages.read(&body).map_err(cannot(&listing))? {
                    visit(&object);
                    seen += 1;
                    if seen % PROGRESS_EVERY == 0 {
                        progress(format!("read {seen} {}", scope.id));
                    }
                }
            }
        }
        Ok(())
    }

    /// The one object that `target` names, with its resource.
    pub(super) async fn the_one(
        &self,
        scopes: &[Scope],
        target: &str,
    ) -> Result<(ResourceId, Object), Error> {
        let mut found = Vec::new();
        for scope in scopes {
            if scope.name.is_none() {
                return Err(Error::Setup(format!("name one object, like {target}/NAME")));
            }
            self.each(scope, |object| found.push((scope.id.clone(), scope.parse(object)))).await?;
        }
        if found.len() > 1 {
            let places: Vec<_> = found
                .iter()
                .map(|(id, object)| {
                    object.namespace().map_or_else(|| id.to_string(), str::to_owned)
                })
                .collect();
            let places = places.join(", ");
            return Err(Error::Setup(format!(
                "there is a {target} in each of {places}; pick one with -n"
            )));
        }
        found.pop().ok_or_else(|| self.missing(target))
    }

    pub(super) fn missing(&self, target: &str) -> Error {
        Error::Setup(match self.config.namespaces.fixed() {
            Some(Namespaces::All) => format!("there is no {target} in any namespace"),
            Some(_) => format!("there is no {target} in {}", self.config.namespaces),
            None => format!("there is no {target} in the scope ({})", self.config.namespaces),
        })
    }

    pub(super) fn handled(&self) -> Vec<&ResourceId> {
        self.registry.specs().filter(|spec| spec.is_handled()).map(|spec| &spec.id).collect()
    }
}
