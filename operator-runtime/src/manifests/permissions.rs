//! The least that an operator must be allowed. `rbac` prints it, and `doctor` checks it.

use std::collections::{BTreeMap, BTreeSet};

use operator_core::{
    lease::Mode,
    plan::Kind,
    rbac::{BuiltIn, Permission},
};

use crate::{
    Error, EventPolicy,
    cluster::Watched,
    config::Config,
    extract::Needs,
    registry::{Blueprint, Function, rbac::GRANTS},
};

pub(crate) struct Permissions {
    /// Each with what it is for.
    pub(crate) needed: BTreeMap<Permission, String>,
    /// What could not be worked out.
    pub(crate) warnings: BTreeSet<String>,
}

/// Some verbs on one resource.
#[derive(Clone, Copy, Default)]
pub(crate) struct Rule<'a> {
    pub(crate) namespace: Option<&'a str>,
    pub(crate) group: &'a str,
    pub(crate) resource: &'a str,
    pub(crate) name: Option<&'a str>,
}

impl Permissions {
    pub(crate) fn add(&mut self, rule: Rule<'_>, verbs: &[&str], why: &str) {
        for verb in verbs {
            let permission = Permission {
                namespace: rule.namespace.map(str::to_owned),
                group: rule.group.into(),
                resource: rule.resource.into(),
                name: rule.name.map(str::to_owned),
                verb: (*verb).into(),
            };
            if !self.needed.keys().any(|known| known.covers(&permission)) {
                self.needed.retain(|known, _| !permission.covers(known));
                self.needed.insert(permission, why.into());
            }
        }
    }
}

struct Survey<'a> {
    config: &'a Config,
    blueprint: &'a Blueprint,
    /// What each `#[rbac]` declares, by module and function.
    declared: Vec<(&'static str, &'static str, Needs)>,
    found: Permissions,
}

/// What is known of a resource. Each is `None` if nothing says.
#[derive(Default)]
struct Shape {
    namespaced: Option<bool>,
    status_subresource: Option<bool>,
}

pub(crate) fn needed(
    config: &Config,
    blueprint: &Blueprint,
    own_namespace: &str,
) -> Result<Permissions, Error> {
    let declared = GRANTS.iter().filter(|grant| config.selects(grant.module)).map(|grant| {
        let mut needs = Needs::default();
        (grant.declare)(&mut needs);
        (grant.module, grant.function, needs)
    });
    let mut declared: Vec<_> = declared.collect();
    declared.sort_by_key(|(module, function, _)| (*module, *function));
    let found = Permissions { needed: BTreeMap::new(), warnings: BTreeSet::new() };
    let mut survey = Survey { config, blueprint, declared, found };
    blueprint.resources.iter().for_each(|watched| survey.resource(watched));
    survey.declarations();
    survey.events();
    survey.leases(own_namespace);
    for crd in config.crds.iter().filter(|_| config.install_crds) {
        let name = crd.id.to_string();
        survey.found.add(Rule { name: Some(&name), ..CRDS }, &["create", "patch"], "--install-crds");
    }
    config.webhooks.permissions(blueprint, own_namespace, &mut survey.found)?;
    Ok(survey.found)
}

pub(crate) const CRDS: Rule<'static> = Rule {
    namespace: None,
    group: "apiextensions.k8s.io",
    resource: "customresourcedefinitions",
    name: None,
};

impl Survey<'_> {
    fn shape(&self, group: &str, plural: &str) -> Shape {
        let is_it = |id: &operator_core::resource::ResourceId| (&*id.group, &*id.plural) == (group, plural);
        let known =
            |namespaced, status| Shape { namespaced: Some(namespaced), status_subresource: Some(status) };
        if let Some(served) =
            self.blueprint.resources.iter().find(|watched| is_it(&watched.id)).and_then(Watched::served)
        {
            return known(served.namespaced, served.status_subresource);
        }
        if let Some(crd) =
            self.config.crds.iter().find(|crd| is_it(&crd.id)).and_then(|crd| crd.definition().ok())
        {
            let has_status = crd
                .spec
                .versions
                .iter()
                .any(|version| version.subresources.as_ref().is_some_and(|all| all.status.is_some()));
            return known(crd.spec.scope == "Namespaced", has_status);
        }
        let needs = self.blueprint.functions().map(|function| &function.entry.needs);
        let mut scopes =
            needs.chain(self.declared.iter().map(|(.., needs)| needs)).flat_map(|needs| &needs.scopes);
        let typed = scopes.find(|(id, _)| is_it(id)).map(|(_, namespaced)| *namespaced);
        match BuiltIn::of(group, plural) {
            Some(built_in) => known(typed.unwrap_or(built_in.namespaced), built_in.may_have_status),
            None => Shape { namespaced: typed, ..Shape::default() },
        }
    }

    /// Grants verbs wherever the operator watches.
    fn grant(&mut self, group: &str, resource: &str, verbs: &[&str], why: &str) {
        let (rule, watched) = (Rule { group, resource, ..Rule::default() }, &self.config.namespaces);
        let plural = resource.split('/').next().unwrap_or(resource);
        let namespaced = self.shape(group, plural).namespaced;
        if watched.is_empty() || namespaced == Some(false) {
            return self.found.add(rule, verbs, why);
        }
        if namespaced.is_none() {
            self.found.warnings.insert(format!(
                "{plural}.{group} is taken to be namespaced; if it is not, move its rules to a ClusterRole"
            ));
        }
        watched
            .iter()
            .for_each(|namespace| self.found.add(Rule { namespace: Some(namespace), ..rule }, verbs, why));
    }

    fn resource(&mut self, watched: &Watched) {
        let (group, plural) = (&*watched.id.group, &*watched.id.plural);
        self.grant(group, plural, &["list", "watch"], "the watch");
        if watched.child_label.is_some() {
            self.grant(group, plural, &["get", "create", "patch", "delete"], "`Children`");
        }
        let any = |test: fn(&Function) -> bool| watched.functions.iter().any(test);
        let edits = any(|function| function.entry.needs.bound_to_object.contains(&"Edit"));
        let reports =
            edits || any(|function| function.entry.returns_a_value || function.handler.condition.is_some());
        // The sweep of children in other namespaces is a recorded handler too.
        let marks = any(|function| {
            function.handler.kind.is_recorded() || matches!(function.handler.kind, Kind::Daemon { .. })
        }) || (watched.rules.kopf.is_some() && watched.rules.acts())
            // What a retired handler left must come off.
            || (watched.is_handled() && !watched.rules.retired.is_empty());
        let subresource = self.shape(group, plural).status_subresource;
        if marks || edits || (reports && subresource != Some(true)) {
            self.grant(
                group,
                plural,
                &["patch"],
                if marks { "the record and the finalizer" } else { "handlers' changes" },
            );
        }
        if reports && subresource != Some(false) {
            self.grant(group, &format!("{plural}/status"), &["patch"], "handlers' results");
        }
        if marks || reports || (watched.is_handled() && !watched.selector.is_empty()) {
            self.grant(group, plural, &["get"], "reading an object again");
        }
    }

    fn declarations(&mut self) {
        let blueprint = self.blueprint;
        let of_extractors = blueprint
            .functions()
            .map(|function| (function.entry.function, function.entry.needs.rbac.clone()));
        let all: Vec<_> = of_extractors
            .chain(self.declared.iter().map(|(_, function, needs)| (*function, needs.rbac.clone())))
            .collect();
        for (function, rules) in all {
            rules.iter().for_each(|(group, resource, verb)| {
                self.grant(group, resource, &[verb], &format!("`{function}`"))
            });
        }
        for entry in blueprint
            .functions()
            .map(|function| &function.entry)
            .filter(|entry| entry.needs.client && entry.needs.rbac.is_empty())
        {
            if !self
                .declared
                .iter()
                .any(|(module, function, _)| (*module, *function) == (entry.place.0, entry.function))
            {
                self.found.warnings.insert(format!(
                    "`{}` ({}) takes `Client` and declares nothing, so its requests may be refused; add `#[rbac(Pod, get, list)]` or the like",
                    entry.function, entry.place.1
                ));
            }
        }
    }

    fn events(&mut self) {
        let posts = self.blueprint.resources.iter().any(Watched::is_handled)
            || self.blueprint.functions().any(|function| function.entry.needs.events);
        if !posts || self.config.events == EventPolicy::None {
            return;
        }
        let verbs = ["create", "patch"];
        self.grant("", "events", &verbs, "Events");
        let mut subjects = self.blueprint.functions().filter_map(|function| function.entry.subject.as_ref());
        if subjects.any(|(id, _)| self.shape(&id.group, &id.plural).namespaced == Some(false)) {
            let rule = Rule { namespace: Some("default"), resource: "events", ..Rule::default() };
            self.found.add(rule, &verbs, "Events about cluster-scoped objects");
        }
    }

    fn leases(&mut self, own_namespace: &str) {
        let Some(mode) = self.config.election else { return };
        let (rule, why) = (
            Rule {
                namespace: Some(own_namespace),
                group: "coordination.k8s.io",
                resource: "leases",
                name: None,
            },
            mode.to_string(),
        );
        self.found.add(rule, &["list", "create"], &why);
        match mode {
            Mode::Leader => {
                self.found.add(Rule { name: Some(self.blueprint.name.as_str()), ..rule }, &["patch"], &why)
            }
            Mode::Shards(_) => self.found.add(rule, &["patch", "delete"], &why),
        }
    }
}
