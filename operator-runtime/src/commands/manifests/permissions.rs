//! The minimal RBAC permissions of an operator. `rbac` prints them, and `doctor` checks them.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use operator_core::{
    planner::HandlerKind,
    resource::{
        ResourceId, Served,
        rbac::{BuiltIn, Permission},
    },
    stored::lease::Mode,
};

use super::rbac::{CRDS, Permissions, Rule};
use crate::{
    Error, EventPolicy,
    cluster::ResourceSpec,
    config::{Config, Namespaces},
    extract::Needs,
    handler::ObjectExtractor,
    registry::{Function, Functions, Registry, rbac::GRANTS},
};

struct Collector<'a> {
    config: &'a Config,
    registry: &'a Registry,
    namespaces: &'a Namespaces,
    /// API discovery results. Empty when there is no cluster to ask.
    discovered: &'a HashMap<ResourceId, Served>,
    /// What each `#[rbac]` declares, by module and function.
    declared: Vec<(&'static str, &'static str, Needs)>,
    found: Permissions,
}

/// What is known about a resource. `None` means unknown.
#[derive(Default)]
struct Shape {
    namespaced: Option<bool>,
    status_subresource: Option<bool>,
}

pub(crate) fn needed(
    config: &Config,
    registry: &Registry,
    own_namespace: &str,
    namespaces: &Namespaces,
    discovered: &HashMap<ResourceId, Served>,
) -> Result<Permissions, Error> {
    let declared = GRANTS.iter().filter(|grant| config.selects(grant.module)).map(|grant| {
        let mut needs = Needs::default();
        (grant.declare)(&mut needs);
        (grant.module, grant.function, needs)
    });
    let mut declared: Vec<_> = declared.collect();
    declared.sort_by_key(|(module, function, _)| (*module, *function));
    let found = Permissions {
        needed: BTreeMap::new(),
        dispensable: BTreeSet::new(),
        warnings: BTreeSet::new(),
    };
    let mut collector = Collector { config, registry, namespaces, discovered, declared, found };
    registry.by_resource.iter().for_each(|functions| collector.resource(functions));
    for id in registry.functions().flat_map(|function| &function.registration.needs.references) {
        collector.grant(&id.group, &id.plural, &["get"], "`Refs`");
    }
    collector.declarations();
    collector.roles_as_children();
    for hook in registry
        .webhooks
        .iter()
        .filter(|hook| hook.selects_by_parent())
        .filter_map(Function::resource_id)
    {
        collector.grant(
            &hook.group,
            &hook.plural,
            &["get"],
            "the labels of a subresource's parent",
        );
    }
    collector.events();
    collector.leases(own_namespace);
    for crd in config.crds.iter().filter(|_| config.install_crds) {
        let name = crd.id.to_string();
        collector.found.add(
            Rule { name: Some(&name), ..CRDS },
            &["create", "patch"],
            "--install-crds",
        );
    }
    config.webhooks.permissions(registry, own_namespace, &mut collector.found)?;
    Ok(collector.found)
}

impl Collector<'_> {
    fn shape(&self, group: &str, plural: &str) -> Shape {
        let is_it =
            |id: &operator_core::resource::ResourceId| (&*id.group, &*id.plural) == (group, plural);
        let known = |namespaced, status| Shape {
            namespaced: Some(namespaced),
            status_subresource: Some(status),
        };
        if let Some((_, served)) = self.discovered.iter().find(|(id, _)| is_it(id)) {
            return known(served.namespaced, served.status_subresource);
        }
        let own = self.config.crds.iter().find(|crd| is_it(&crd.id));
        if let Some(crd) = own.and_then(|crd| crd.definition().ok()) {
            let mut subresources =
                crd.spec.versions.iter().filter_map(|version| version.subresources.as_ref());
            let has_status = subresources.any(|all| all.status.is_some())
                || self.config.kstatus.iter().any(is_it);
            return known(crd.spec.scope == "Namespaced", has_status);
        }
        let needs = self.registry.functions().map(|function| &function.registration.needs);
        let mut scopes = needs
            .chain(self.declared.iter().map(|(.., needs)| needs))
            .flat_map(|needs| &needs.scopes);
        let typed = scopes.find(|(id, _)| is_it(id)).map(|(_, namespaced)| *namespaced);
        match BuiltIn::of(group, plural) {
            Some(built_in) => known(typed.unwrap_or(built_in.namespaced), built_in.may_have_status),
            None => Shape { namespaced: typed, ..Shape::default() },
        }
    }

    /// Grants verbs wherever the operator watches.
    fn grant(&mut self, group: &str, resource: &str, verbs: &[&str], why: &str) {
        self.grant_rule(Rule { group, resource, ..Rule::default() }, verbs, why);
    }

    fn grant_rule(&mut self, rule: Rule<'_>, verbs: &[&str], why: &str) {
        let Rule { group, resource, .. } = rule;
        let plural = resource.split('/').next().unwrap_or(resource);
        let namespaced = self.shape(group, plural).namespaced;
        if namespaced.is_none() && *self.namespaces != Namespaces::All {
            self.found.warnings.insert(format!(
                "{plural}.{group} is taken to be namespaced; if it is not, move its rules to a \
                 ClusterRole"
            ));
        }
        for namespace in self.namespaces.to_list(namespaced != Some(false)) {
            self.found.add(Rule { namespace, ..rule }, verbs, why);
        }
    }

    fn resource(&mut self, Functions { spec, handlers, .. }: &Functions) {
        let (group, plural) = (&*spec.id.group, &*spec.id.plural);
        self.grant(group, plural, &["list", "watch"], "the watch");
        if spec.is_child_kind() {
            self.grant(group, plural, &["get", "create", "patch", "delete"], "`Children`");
        }
        if spec.optional && !self.discovered.contains_key(&spec.id) {
            self.found.dispensable.insert((group.into(), plural.into()));
        }
        if !spec.child_kinds.is_empty() {
            let finalizers = format!("{plural}/finalizers");
            self.grant(group, &finalizers, &["update"], "`blockOwnerDeletion` on children");
            self.found.dispensable.insert((group.into(), finalizers));
        }
        let any = |test: fn(&Function) -> bool| handlers.iter().any(test);
        let edits = any(|function| {
            function.registration.needs.bound_to_object.contains(&ObjectExtractor::Edit)
        });
        let reports = edits
            || spec.rules.kstatus
            || any(|function| {
                function.registration.returns_a_value || function.handler.condition.is_some()
            });
        // The built-in handler that deletes children in other namespaces is recorded too.
        let marks = any(|function| {
            function.handler.kind.is_recorded() || matches!(function.handler.kind, HandlerKind::Daemon { .. })
        }) || (spec.rules.kopf.is_some() && spec.rules.acts())
            // A retired handler's record entry and finalizer must be removed.
            || (spec.is_handled() && !spec.rules.retired.is_empty());
        let subresource = self.shape(group, plural).status_subresource;
        if marks || edits || (reports && subresource != Some(true)) {
            let why = if marks { "the record and the finalizer" } else { "handlers' changes" };
            self.grant(group, plural, &["patch"], why);
        }
        if reports && subresource != Some(false) {
            self.grant(group, &format!("{plural}/status"), &["patch"], "handlers' results");
        }
        if marks || reports || (spec.is_handled() && spec.server_selection().is_filtered()) {
            self.grant(group, plural, &["get"], "reading an object again");
        }
    }

    fn declarations(&mut self) {
        let registrations = || self.registry.functions().map(|function| &function.registration);
        let mut all: Vec<_> =
            registrations().map(|one| (one.function, one.needs.rbac.clone())).collect();
        all.extend(
            self.declared.iter().map(|(_, function, needs)| (*function, needs.rbac.clone())),
        );
        for (function, rules) in all {
            for Permission { group, resource, name, verb, .. } in &rules {
                let rule = Rule { group, resource, name: name.as_deref(), namespace: None };
                self.grant_rule(rule, &[verb], &format!("`{function}`"));
            }
        }
        for Function { registration, .. } in self.registry.functions() {
            let own = (registration.place.0, registration.function);
            let has_attribute =
                self.declared.iter().any(|(module, function, _)| (*module, *function) == own);
            if registration.needs.client && registration.needs.rbac.is_empty() && !has_attribute {
                self.found.warnings.insert(format!(
                    "`{}` ({}) takes `Client` and declares nothing, so its requests may be \
                     refused; add `#[rbac(Pod, get, list)]` or the like",
                    registration.function, registration.place.1
                ));
            }
        }
    }

    /// Kubernetes lets nobody hand out permissions that they lack, unless they may `bind` or
    /// `escalate`.
    fn roles_as_children(&mut self) {
        let kinds = self
            .registry
            .specs()
            .filter(|spec| spec.is_child_kind() && spec.id.group == "rbac.authorization.k8s.io");
        for plural in kinds.map(|spec| &spec.id.plural) {
            let (verb, role) = match &**plural {
                "rolebindings" | "clusterrolebindings" => ("bind", "ClusterRole"),
                "roles" => ("escalate", "Role"),
                _ => ("escalate", "ClusterRole"),
            };
            if self.found.needed.keys().all(|permission| permission.verb != verb) {
                self.found.warnings.insert(format!(
                    "{plural} are children, which is refused unless the operator has every \
                     permission of that role; add `#[rbac({role}, {verb}, names = \
                     [\"the-role\"])]` or the like"
                ));
            }
        }
    }

    fn events(&mut self) {
        let posts = self.registry.specs().any(ResourceSpec::is_handled)
            || self.registry.functions().any(|function| function.registration.needs.events);
        if !posts || self.config.events == EventPolicy::None {
            return;
        }
        let verbs = ["create", "patch"];
        self.grant("", "events", &verbs, "Events");
        let mut subjects = self.registry.functions().filter_map(Function::resource_id);
        if subjects.any(|id| self.shape(&id.group, &id.plural).namespaced == Some(false)) {
            let rule = Rule { namespace: Some("default"), resource: "events", ..Rule::default() };
            self.found.add(rule, &verbs, "Events about cluster-scoped objects");
        }
    }

    fn leases(&mut self, own_namespace: &str) {
        let namespace = Some(own_namespace);
        let rule = Rule { namespace, group: "coordination.k8s.io", resource: "leases", name: None };
        if self.config.take_over {
            self.found.add(rule, &["list", "create", "patch", "delete"], "--take-over");
        }
        let Some(mode) = self.config.election else { return };
        let why = mode.to_string();
        self.found.add(rule, &["list", "create"], &why);
        match mode {
            Mode::Leader => self.found.add(
                Rule { name: Some(self.registry.name.as_str()), ..rule },
                &["patch"],
                &why,
            ),
            Mode::Shards(_) => self.found.add(rule, &["patch", "delete"], &why),
        }
    }
}
