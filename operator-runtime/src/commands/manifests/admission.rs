//! Each admission handler as an entry of a webhook configuration, as narrow as its options allow.

use std::time::Duration;

use operator_core::{admission::NOT_A_RELEASE, resource::ResourceId, syntax::selector::Selector};
use serde_json::{Value, json};

use crate::{
    config::{NamespaceFilter, webhooks::Endpoint},
    registry::{
        Function, Registry,
        registration::{Attribute, FailurePolicy},
    },
};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(9);
/// The API server waits 30 seconds at most, and our answer must come first.
const LONGEST_TIMEOUT: Duration = Duration::from_secs(29);

/// One `on::validate` or `on::mutate` handler.
pub(crate) struct AdmissionHook<'a> {
    pub(crate) function: &'a Function,
    pub(crate) resource: &'a ResourceId,
    /// The webhook's name, which the API server shows in a denial. It is also the last part of its
    /// path.
    pub(crate) name: String,
}

/// The admission handlers of one attribute, in order.
pub(crate) fn hooks(registry: &Registry, attribute: Attribute) -> Vec<AdmissionHook<'_>> {
    let mut hooks: Vec<AdmissionHook> = Vec::new();
    for function in
        registry.webhooks.iter().filter(|function| function.registration.attribute == attribute)
    {
        let Some((resource, _)) = &function.registration.subject else { continue };
        let dashed =
            function.handler.name.to_lowercase().replace(|c: char| !c.is_ascii_alphanumeric(), "-");
        let stem = dashed[..dashed.len().min(55)].trim_matches('-');
        let stem = if stem.is_empty() { "handler" } else { stem };
        let suffixes =
            (1..).map(|number| if number == 1 { String::new() } else { format!("-{number}") });
        let mut names = suffixes
            .map(|suffix| format!("{stem}{suffix}.{}.{}", resource.plural, registry.name.as_str()));
        let name =
            names.find(|name| hooks.iter().all(|known| known.name != *name)).unwrap_or_default();
        hooks.push(AdmissionHook { function, resource, name });
    }
    hooks
}

impl AdmissionHook<'_> {
    pub(crate) fn path(&self) -> String {
        format!("/{}/{}", if self.mutates() { "mutate" } else { "validate" }, self.name)
    }

    pub(crate) fn mutates(&self) -> bool {
        self.function.registration.attribute == Attribute::Mutate
    }

    pub(crate) fn timeout(&self) -> Duration {
        self.function.handler.retry.timeout.unwrap_or(DEFAULT_TIMEOUT).min(LONGEST_TIMEOUT)
    }

    pub(crate) fn fails_open(&self) -> bool {
        self.function.registration.options.failure_policy == Some(FailurePolicy::Ignore)
    }

    /// The configuration entry. Every default is explicit, so any difference in the stored entry is
    /// drift.
    pub(crate) fn entry(
        &self,
        scope: &NamespaceFilter,
        endpoint: &Endpoint,
        bundle: Option<&str>,
    ) -> Value {
        let (options, id) = (&self.function.registration.options, self.resource);
        let resource = options.subresource.map_or_else(
            || id.plural.clone(),
            |subresource| format!("{}/{subresource}", id.plural),
        );
        let operations =
            if options.operations.is_empty() { &["CREATE", "UPDATE"] } else { options.operations };
        // For a Namespace, `namespaceSelector` matches the object itself, so the scope is left out.
        let scope = (*self.resource != ResourceId::namespaces()).then_some(scope);
        let mut entry = json!({
            "name": self.name,
            "admissionReviewVersions": ["v1"],
            "clientConfig": endpoint.client_config(&self.path(), bundle),
            "rules": [{"apiGroups": [id.group], "apiVersions": [id.version], "resources": [resource], "operations": operations, "scope": "*"}],
            "matchPolicy": "Equivalent",
            "matchConditions": [{"name": "not-a-release", "expression": NOT_A_RELEASE}],
            "namespaceSelector": self.namespaces(scope, endpoint),
            "objectSelector": if self.function.selects_by_parent() { json!({}) } else { self.function.handler.filter.labels.to_json() },
            "failurePolicy": if self.fails_open() { "Ignore" } else { "Fail" },
            "sideEffects": if options.side_effects == Some(true) { "NoneOnDryRun" } else { "None" },
            "timeoutSeconds": self.timeout().as_secs() + 1,
        });
        if let Some(condition) = Self::namespace_patterns(scope) {
            entry["matchConditions"] = json!([entry["matchConditions"][0], condition]);
        }
        if self.mutates() {
            entry["reinvocationPolicy"] = "Never".into();
        }
        entry
    }

    /// A selector cannot express a pattern, and a list of names would miss a namespace that is new.
    fn namespace_patterns(scope: Option<&NamespaceFilter>) -> Option<Value> {
        let scope = scope.filter(|scope| scope.has_patterns())?;
        let any = scope.names.join("|").replace('*', ".*").replace('?', ".");
        let expression =
            format!("!has(request.namespace) || request.namespace.matches('^(|{any})$')");
        Some(json!({"name": "in-scope", "expression": expression}))
    }

    fn namespaces(&self, scope: Option<&NamespaceFilter>, endpoint: &Endpoint) -> Value {
        let rule = |operator: &str, names: Value| json!({"key": "kubernetes.io/metadata.name", "operator": operator, "values": names});
        let (id, mut rules) = (self.resource, Vec::new());
        if let Some(scope) = scope {
            if !scope.names.is_empty() && !scope.has_patterns() {
                rules.push(rule("In", json!(scope.names)));
            }
            let selector = scope.selector.parse::<Selector>().unwrap_or_default().to_json();
            rules.extend(selector["matchExpressions"].as_array().into_iter().flatten().cloned());
        }
        // Exclude system namespaces, or a webhook outage could stop the cluster or its own pod from
        // recovering.
        let built_in = !id.could_be_custom() || id.group.ends_with(".k8s.io");
        if built_in && self.function.registration.options.system_namespaces != Some(true) {
            let mut excluded = vec!["kube-system"];
            if let Endpoint::Service { namespace, .. } = endpoint
                && namespace != "kube-system"
            {
                excluded.push(namespace);
            }
            rules.push(rule("NotIn", json!(excluded)));
        }
        if rules.is_empty() { json!({}) } else { json!({"matchExpressions": rules}) }
    }
}
