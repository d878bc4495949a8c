//! Works out the fewest RBAC permissions with which an operator runs. The command `rbac` prints
//! them as roles, and `doctor` checks them against a cluster.
//!
//! Most permissions follow from the handlers, their parameters and the flags. The SDK cannot see
//! which requests a handler sends through `Client`, so the user declares those with `#[rbac]`.
//!
//! A *child* is an object that a handler makes for its own object, the *parent*. A *dispensable*
//! permission is granted like any other, but `doctor` only warns if it is missing.

mod escalation;
mod set;
mod shape;
mod webhooks;

use std::collections::HashMap;

use operator_core::{
    children::witness,
    planner::HandlerKind,
    resource::{ResourceId, Served, rbac::Permission},
    stored::lease::Mode,
    workloads::pacing::Turns,
};

use self::{
    set::{Permissions, Target},
    shape::Shapes,
};
use crate::{
    Error, EventPolicy,
    cluster::{ResourceSpec, View},
    config::{Config, Namespaces},
    extract::Needs,
    handler::ObjectExtractor,
    registry::{Function, Functions, Registry, rbac::GRANTS},
};

/// The permissions of an operator that runs in `own_namespace` and watches `namespaces`.
/// `discovered` has the results of API discovery, and is empty when there is no cluster to ask.
pub(crate) fn needed(
    config: &Config,
    registry: &Registry,
    own_namespace: &str,
    namespaces: &Namespaces,
    discovered: &HashMap<ResourceId, Served>,
) -> Result<Permissions, Error> {
    let rbac_attributes = &rbac_attributes(config);
    let mut collector = Collector {
        config,
        registry,
        namespaces,
        rbac_attributes,
        shapes: Shapes { discovered, config, registry, rbac_attributes },
        permissions: Permissions::default(),
    };
    // If a permission is needed twice, it keeps the reason that was given first.
    for functions in &registry.by_resource {
        collector.grant_for_watch(&functions.spec);
        collector.grant_for_handlers(functions);
    }
    collector.grant_for_references();
    collector.grant_declared();
    collector.warn_of_undeclared_clients();
    collector.grant_for_subresource_parents();
    collector.grant_for_events();
    collector.grant_for_leases(own_namespace);
    collector.grant_for_paced_restarts(own_namespace);
    collector.grant_for_installing_crds();

    let mut permissions = collector.permissions;
    escalation::check(&mut permissions, registry, namespaces);
    webhooks::add(&mut permissions, &config.webhooks, registry, own_namespace)?;
    Ok(permissions)
}

/// One `#[rbac(..)]` in the program. It can be on any function, not only on a handler.
struct RbacAttribute {
    module: &'static str,
    function: &'static str,
    /// What the attribute declares.
    needs: Needs,
}

/// The `#[rbac]` attributes in this operator's modules. They are sorted, because the linker lists
/// them in no fixed order.
fn rbac_attributes(config: &Config) -> Vec<RbacAttribute> {
    let mut attributes = Vec::new();
    for grant in GRANTS.iter().filter(|grant| config.selects(grant.module)) {
        let mut needs = Needs::default();
        (grant.declare)(&mut needs);
        attributes.push(RbacAttribute { module: grant.module, function: grant.function, needs });
    }
    attributes.sort_by_key(|attribute| (attribute.module, attribute.function));
    attributes
}

/// Goes through the features of an operator, and collects the permissions that each one needs.
struct Collector<'a> {
    config: &'a Config,
    registry: &'a Registry,
    /// The namespaces that the operator watches.
    namespaces: &'a Namespaces,
    rbac_attributes: &'a [RbacAttribute],
    shapes: Shapes<'a>,
    permissions: Permissions,
}

impl Collector<'_> {
    /// Grants `verbs` in each namespace that the operator watches. The grant is cluster-wide if the
    /// operator watches all namespaces, or if the resource is cluster-scoped.
    fn grant(&mut self, target: Target<'_>, verbs: &[&str], why: &str) {
        let Target { group, resource, .. } = target;
        let plural = resource.split_once('/').map_or(resource, |(plural, _subresource)| plural);
        let namespaced = self.shapes.of(group, plural).namespaced;
        if namespaced.is_none() && *self.namespaces != Namespaces::All {
            self.permissions.warnings.insert(format!(
                "{plural}.{group} is taken to be namespaced; if it is not, move its rules to a \
                 ClusterRole"
            ));
        }
        let is_namespaced = namespaced.unwrap_or(true);
        for namespace in self.namespaces.to_list(is_namespaced) {
            self.permissions.add(Target { namespace, ..target }, verbs, why);
        }
    }

    /// Grants what is needed to watch a resource, and to use its objects as children or parents.
    fn grant_for_watch(&mut self, spec: &ResourceSpec) {
        let ResourceId { group, plural, .. } = &spec.id;
        let objects = Target::all(group, plural);
        self.grant(objects, &["list", "watch"], "the watch");
        if spec.is_child_kind() {
            self.grant(objects, &["get", "create", "patch", "delete"], "`Children`");
        }
        // The operator runs without an optional resource that the cluster does not serve.
        if spec.optional && !self.shapes.discovered.contains_key(&spec.id) {
            self.permissions.dispensable.insert((group.clone(), plural.clone()));
        }
        // Only a cluster with the admission plugin OwnerReferencesPermissionEnforcement, such as
        // OpenShift, checks this permission.
        if !spec.child_kinds.is_empty() {
            let finalizers = format!("{plural}/finalizers");
            let why = "`blockOwnerDeletion` on children";
            self.grant(Target::all(group, &finalizers), &["update"], why);
            self.permissions.dispensable.insert((group.clone(), finalizers));
        }
        // A child outside its parent's namespace can have no owner reference, so it does not show
        // whether the parent was deleted with `--cascade=orphan`. The operator learns that from the
        // *witness*: a small object that it creates beside the parent.
        if self.may_have_children_elsewhere(spec) {
            let ResourceId { group, plural, .. } = witness::resource();
            let why = "`--cascade=orphan` of children in other namespaces";
            self.grant(Target::all(&group, &plural), &["get", "create", "patch"], why);
            self.permissions.dispensable.insert((group, plural));
        }
    }

    /// Whether a namespaced object of this resource can have a child outside its namespace.
    fn may_have_children_elsewhere(&self, parents: &ResourceSpec) -> bool {
        let is_cluster_scoped =
            |id: &ResourceId| self.shapes.of(&id.group, &id.plural).namespaced == Some(false);
        if parents.child_kinds.is_empty() || is_cluster_scoped(&parents.id) {
            return false;
        }
        let mut child_kinds =
            self.registry.specs().filter(|spec| spec.parents.contains(&parents.id));
        // With a single watched namespace, only a cluster-scoped child can be elsewhere.
        self.namespaces.len() != Some(1) || child_kinds.any(|spec| is_cluster_scoped(&spec.id))
    }

    /// Grants what the operator needs in order to write to the objects that it handles.
    fn grant_for_handlers(&mut self, Functions { spec, handlers, .. }: &Functions) {
        let ResourceId { group, plural, .. } = &spec.id;
        let objects = Target::all(group, plural);
        let edits = handlers.iter().any(takes_edit);
        let writes_status = edits || spec.rules.kstatus || handlers.iter().any(reports_in_status);
        let writes_bookkeeping = writes_record_or_finalizer(spec, handlers);

        // A status is written to `/status` if the resource has that subresource, and otherwise to
        // the object itself. If that is unknown, both are granted.
        let status_subresource = self.shapes.of(group, plural).status_subresource;
        let may_have_subresource = status_subresource != Some(false);
        let may_lack_subresource = status_subresource != Some(true);
        if writes_bookkeeping || self.may_return_conditions(spec, handlers) {
            self.grant(objects, &["patch"], "the record and the finalizer");
        } else if edits || (writes_status && may_lack_subresource) {
            self.grant(objects, &["patch"], "handlers' changes");
        }
        if writes_status && may_have_subresource {
            let status = format!("{plural}/status");
            self.grant(Target::all(group, &status), &["patch"], "handlers' results");
        }

        // The operator reads an object again after a write has conflicted. It also does so when an
        // object leaves a watch that has a selector, to learn whether the object was deleted.
        let watch_has_selector = spec.is_handled() && spec.server_selection().is_filtered();
        if writes_bookkeeping || writes_status || watch_has_selector {
            self.grant(objects, &["get"], "reading an object again");
        }
    }

    /// Grants `get` on the resources that handlers read through `Refs`.
    fn grant_for_references(&mut self) {
        for function in self.registry.functions() {
            for id in &function.registration.needs.references {
                self.grant(Target::all(&id.group, &id.plural), &["get"], "`Refs`");
            }
        }
    }

    /// Grants what the handlers' extractors and the `#[rbac]` attributes declare.
    fn grant_declared(&mut self) {
        for Function { registration, .. } in self.registry.functions() {
            self.grant_declared_by(registration.function, &registration.needs);
        }
        for attribute in self.rbac_attributes {
            self.grant_declared_by(attribute.function, &attribute.needs);
        }
    }

    fn grant_declared_by(&mut self, function: &str, needs: &Needs) {
        for Permission { group, resource, name, verb, .. } in &needs.rbac {
            let target = Target { name: name.as_deref(), ..Target::all(group, resource) };
            self.grant(target, &[verb], &format!("`{function}`"));
        }
    }

    /// Warns of each handler that takes `Client` but declares no permission.
    fn warn_of_undeclared_clients(&mut self) {
        for Function { registration, .. } in self.registry.functions() {
            let module = registration.place.module;
            let file = registration.place.file;
            let function = registration.function;
            let has_attribute = self
                .rbac_attributes
                .iter()
                .any(|attribute| attribute.module == module && attribute.function == function);
            if registration.needs.client && registration.needs.rbac.is_empty() && !has_attribute {
                self.permissions.warnings.insert(format!(
                    "`{function}` ({file}) takes `Client` and declares nothing, so its requests \
                     may be refused; add `#[rbac(Pod, get, list)]` or the like"
                ));
            }
        }
    }

    /// Grants `get` for each webhook that reviews a subresource and has a selector. For example, a
    /// webhook for `pods/exec` must read the pod in order to check the pod's labels.
    fn grant_for_subresource_parents(&mut self) {
        for function in &self.registry.webhooks {
            if function.selects_by_parent()
                && let Some(id) = function.resource_id()
            {
                let why = "the labels of a subresource's parent";
                self.grant(Target::all(&id.group, &id.plural), &["get"], why);
            }
        }
    }

    fn grant_for_events(&mut self) {
        let posts_events = self.registry.specs().any(ResourceSpec::is_handled)
            || self.registry.functions().any(|function| function.registration.needs.events);
        if !posts_events || self.config.events == EventPolicy::None {
            return;
        }
        let events = Target::all("", "events");
        let verbs = ["create", "patch"];
        self.grant(events, &verbs, "Events");

        // An Event about a cluster-scoped object is stored in the namespace `default`.
        let handles_cluster_scoped = self
            .registry
            .functions()
            .filter_map(Function::resource_id)
            .any(|id| self.shapes.of(&id.group, &id.plural).namespaced == Some(false));
        if handles_cluster_scoped {
            let why = "Events about cluster-scoped objects";
            self.permissions.add(events.in_namespace("default"), &verbs, why);
        }
    }

    fn grant_for_leases(&mut self, own_namespace: &str) {
        let leases = Target::all("coordination.k8s.io", "leases").in_namespace(own_namespace);
        if self.config.take_over {
            self.permissions.add(leases, &["list", "create", "patch", "delete"], "--take-over");
        }
        let Some(mode) = self.config.election else { return };
        let flag = mode.to_string();
        self.permissions.add(leases, &["list", "create"], &flag);
        match mode {
            // Leader election has a single Lease, which is named after the operator.
            Mode::Leader => {
                self.permissions.add(leases.named(self.registry.name.as_str()), &["patch"], &flag);
            }
            Mode::Shards(_) => self.permissions.add(leases, &["patch", "delete"], &flag),
        }
    }

    /// Whether a reconciler or a timer may return status conditions. If so, the operator must be
    /// able to write its record, where it lists the types of the returned conditions. With that
    /// list it can remove a condition that the handler no longer returns, even after a restart.
    fn may_return_conditions(&self, spec: &ResourceSpec, handlers: &[Function]) -> bool {
        spec.rules.is_custom
            && handlers
                .iter()
                .any(|function| function.registration.returns_a_value && function.owns_its_result())
            && self.config.may_have_conditions(&spec.id)
    }

    /// `paced()` is a call inside a handler, which cannot be seen from here. So any operator whose
    /// children are workloads gets these permissions, and only one with `Members` is known to need
    /// them.
    fn grant_for_paced_restarts(&mut self, own_namespace: &str) {
        let why = "paced restarts";
        let needed_anyway: Vec<_> = self.permissions.needed.keys().cloned().collect();
        let name = Turns::lease_name(&self.registry.name);
        let leases = Target::all("coordination.k8s.io", "leases").in_namespace(own_namespace);
        for workloads in self.registry.specs().filter(|spec| spec.has_paceable_children()) {
            self.permissions.add(leases, &["create"], why);
            self.permissions.add(leases.named(&name), &["get", "watch", "patch"], why);
            if workloads.id.plural == "statefulsets" {
                self.grant(Target::all("apps", "controllerrevisions"), &["get"], why);
            }
            let parents = self.registry.specs().filter(|spec| workloads.parents.contains(&spec.id));
            for parent in parents.filter(|spec| spec.is_handled()) {
                self.grant_for_restart_condition(parent);
            }
        }
        if !self.registry.specs().any(|spec| spec.view == View::Members) {
            let added = self.permissions.needed.keys().filter(|it| !needed_anyway.contains(it));
            self.permissions.maybe_unused.extend(added.cloned());
        }
    }

    fn grant_for_restart_condition(&mut self, parent: &ResourceSpec) {
        let ResourceId { group, plural, .. } = &parent.id;
        if parent.rules.is_custom && self.config.may_have_conditions(&parent.id) {
            // Whoever has children may patch the parent itself, for the record.
            let status = format!("{plural}/status");
            self.grant(Target::all(group, &status), &["patch"], "the condition RestartPending");
        }
    }

    fn grant_for_installing_crds(&mut self) {
        if !self.config.install_crds {
            return;
        }
        for crd in &self.config.crds {
            let name = crd.id.to_string();
            self.permissions.add(Target::crd(&name), &["get", "create", "patch"], "--install-crds");
            // Before the operator applies a CRD that drops a field or a version, it lists the
            // objects of all namespaces to check that no stored data would be lost.
            let objects = Target::all(&crd.id.group, &crd.id.plural);
            self.permissions.add(objects, &["list"], "--install-crds");
        }
    }
}

/// Whether a handler takes `Edit`, with which it can change any part of its object.
fn takes_edit(function: &Function) -> bool {
    function.registration.needs.bound_to_object.contains(&ObjectExtractor::Edit)
}

/// Whether a handler's result or condition is written to its object's status.
fn reports_in_status(function: &Function) -> bool {
    function.registration.returns_a_value || function.handler.condition.is_some()
}

/// Whether the operator changes its finalizer or its record on the objects of a resource. The
/// record is the annotation that says which handlers have run.
fn writes_record_or_finalizer(spec: &ResourceSpec, handlers: &[Function]) -> bool {
    // A recorded handler stores its progress in the record, and a daemon needs the finalizer. The
    // built-in handler that deletes children in other namespaces counts too.
    let is_needed_by_a_handler = handlers.iter().any(|function| {
        let kind = &function.handler.kind;
        let stores_ticks = matches!(kind, HandlerKind::Timer(timer) if timer.may_store_ticks());
        kind.is_recorded() || stores_ticks || matches!(kind, HandlerKind::Daemon { .. })
    });
    // An operator that replaces a kopf operator takes over kopf's annotations and finalizer.
    let adopts_from_kopf = spec.rules.kopf.is_some() && spec.rules.acts();
    // A *retired* handler is one that an earlier release had. Its entry in the record, and the
    // finalizer that it needed, must be removed.
    let has_retired_handlers = spec.is_handled() && !spec.rules.retired.is_empty();
    is_needed_by_a_handler || adopts_from_kopf || has_retired_handlers
}
