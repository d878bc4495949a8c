//! Describes each `on::validate` and `on::mutate` handler as a webhook in a webhook configuration.
//!
//! A webhook's rules and selectors are as narrow as the handler's options allow, so that the API
//! server calls the operator as seldom as possible. The running operator registers these webhooks
//! itself, and with `--webhooks static` they are printed in the manifests.
//!
//! The *scope* is the namespaces that the operator watches. A webhook is called only for requests
//! in those namespaces, and for cluster-scoped objects.

use std::time::Duration;

use k8s_openapi::{
    ByteString,
    api::admissionregistration::v1::{
        MatchCondition, MutatingWebhook, RuleWithOperations, ServiceReference, ValidatingWebhook,
        WebhookClientConfig,
    },
    apimachinery::pkg::apis::meta::v1::{LabelSelector, LabelSelectorRequirement},
};
use operator_core::{
    admission::NOT_A_FINALIZER_REMOVAL, resource::ResourceId, syntax::selector::Selector,
};
use serde_json::{Value, json};

use crate::{
    config::{NamespaceFilter, webhooks::Endpoint},
    registry::{
        Function, Registry,
        registration::{Attribute, FailurePolicy},
    },
};

/// How long a handler with no `timeout` may run. The webhook's `timeoutSeconds` is one second more,
/// which gives Kubernetes' own default of 10 seconds.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(9);
/// The longest that any handler may run. The API server waits 30 seconds at most, and the operator
/// must answer before then.
const LONGEST_TIMEOUT: Duration = Duration::from_secs(29);
/// How much of a handler's name goes into its webhook's name. A DNS label has at most 63
/// characters, and the rest is room for a suffix such as `-2`.
const LONGEST_HANDLER_LABEL: usize = 55;

/// The label that Kubernetes gives to every Namespace, with the Namespace's name as its value.
pub(crate) const NAMESPACE_NAME_LABEL: &str = "kubernetes.io/metadata.name";

/// One `on::validate` or `on::mutate` handler, with the webhook that calls it.
pub(crate) struct AdmissionWebhook<'a> {
    pub(crate) function: &'a Function,
    /// The resource whose requests the handler reviews.
    pub(crate) resource: &'a ResourceId,
    /// The webhook's name, such as `check-size.databases.db.example.com`. The API server shows it
    /// in a denial, and it is the last part of the webhook's path.
    pub(crate) name: String,
}

/// The handlers that have this attribute, `Validate` or `Mutate`, in the registry's order.
pub(crate) fn admission_webhooks(
    registry: &Registry,
    attribute: Attribute,
) -> Vec<AdmissionWebhook<'_>> {
    let mut webhooks = Vec::new();
    for function in &registry.webhooks {
        if function.registration.attribute != attribute {
            continue;
        }
        let Some((resource, _)) = &function.registration.subject else { continue };
        let domain = format!("{}.{}", resource.plural, registry.name.as_str());
        let name = unused_name(&dns_label(&function.handler.name), &domain, &webhooks);
        webhooks.push(AdmissionWebhook { function, resource, name });
    }
    webhooks
}

/// Turns a handler's name into a DNS label: `check_size` becomes `check-size`.
fn dns_label(handler_name: &str) -> String {
    let mut dashed = handler_name
        .to_lowercase()
        .replace(|character: char| !character.is_ascii_alphanumeric(), "-");
    dashed.truncate(LONGEST_HANDLER_LABEL);
    match dashed.trim_matches('-') {
        "" => "handler".into(),
        label => label.into(),
    }
}

/// `label.domain`, or `label-2.domain` and so on if an earlier webhook has that name.
fn unused_name(label: &str, domain: &str, earlier: &[AdmissionWebhook<'_>]) -> String {
    let mut name = format!("{label}.{domain}");
    let mut number = 1;
    while earlier.iter().any(|webhook| webhook.name == name) {
        number += 1;
        name = format!("{label}-{number}.{domain}");
    }
    name
}

impl AdmissionWebhook<'_> {
    /// The path at which the webhook server answers for this handler.
    pub(crate) fn path(&self) -> String {
        let prefix = if self.mutates() { "mutate" } else { "validate" };
        format!("/{prefix}/{}", self.name)
    }

    fn mutates(&self) -> bool {
        self.function.registration.attribute == Attribute::Mutate
    }

    /// How long the handler may run.
    pub(crate) fn timeout(&self) -> Duration {
        self.function.handler.retry.timeout.unwrap_or(DEFAULT_TIMEOUT).min(LONGEST_TIMEOUT)
    }

    /// Whether a request is allowed when the handler fails or cannot be reached.
    pub(crate) fn fails_open(&self) -> bool {
        self.function.registration.options.failure_policy == Some(FailurePolicy::Ignore)
    }

    /// The webhook as JSON, for code that treats mutating and validating configurations alike.
    /// `ca_bundle` is PEM.
    #[cfg_attr(not(feature = "webhooks"), allow(dead_code))]
    pub(crate) fn entry(
        &self,
        scope: &NamespaceFilter,
        endpoint: &Endpoint,
        ca_bundle: &str,
    ) -> Value {
        if self.mutates() {
            json!(self.mutating_webhook(scope, endpoint, Some(ca_bundle)))
        } else {
            json!(self.validating_webhook(scope, endpoint, Some(ca_bundle)))
        }
    }

    /// The webhook for the namespaces in `scope`.
    ///
    /// Every field that has a default is set. The API server then stores the webhook as it was
    /// sent, and any difference in the stored webhook means that somebody has changed it.
    pub(super) fn validating_webhook(
        &self,
        scope: &NamespaceFilter,
        endpoint: &Endpoint,
        ca_bundle: Option<&str>,
    ) -> ValidatingWebhook {
        // In a request about a Namespace, `namespaceSelector` is matched against that Namespace
        // itself. Like any cluster-scoped object, a Namespace must be reviewed whatever the scope.
        let all_namespaces = NamespaceFilter::default();
        let reviews_namespaces = *self.resource == ResourceId::namespaces();
        let scope = if reviews_namespaces { &all_namespaces } else { scope };

        let failure_policy = if self.fails_open() { "Ignore" } else { "Fail" };
        let has_side_effects = self.function.registration.options.side_effects == Some(true);
        let side_effects = if has_side_effects { "NoneOnDryRun" } else { "None" };
        // The API server waits a second longer than the handler may run. If the handler times out,
        // the operator then still has time to answer.
        let timeout_seconds = self.timeout().as_secs() + 1;
        ValidatingWebhook {
            name: self.name.clone(),
            admission_review_versions: vec!["v1".into()],
            client_config: self.client_config(endpoint, ca_bundle),
            rules: Some(vec![self.rule()]),
            match_policy: Some("Equivalent".into()),
            match_conditions: Some(match_conditions(scope)),
            namespace_selector: Some(self.namespace_selector(scope, endpoint)),
            object_selector: Some(self.object_selector()),
            failure_policy: Some(failure_policy.into()),
            side_effects: side_effects.into(),
            timeout_seconds: i32::try_from(timeout_seconds).ok(),
        }
    }

    /// The same as [`Self::validating_webhook`], with the one field that only a mutating webhook
    /// has.
    pub(super) fn mutating_webhook(
        &self,
        scope: &NamespaceFilter,
        endpoint: &Endpoint,
        ca_bundle: Option<&str>,
    ) -> MutatingWebhook {
        let common = self.validating_webhook(scope, endpoint, ca_bundle);
        MutatingWebhook {
            reinvocation_policy: Some("Never".into()),
            name: common.name,
            admission_review_versions: common.admission_review_versions,
            client_config: common.client_config,
            rules: common.rules,
            match_policy: common.match_policy,
            match_conditions: common.match_conditions,
            namespace_selector: common.namespace_selector,
            object_selector: common.object_selector,
            failure_policy: common.failure_policy,
            side_effects: common.side_effects,
            timeout_seconds: common.timeout_seconds,
        }
    }

    fn client_config(&self, endpoint: &Endpoint, ca_bundle: Option<&str>) -> WebhookClientConfig {
        let mut config = WebhookClientConfig {
            ca_bundle: ca_bundle.map(|pem| ByteString(pem.into())),
            ..Default::default()
        };
        match endpoint {
            Endpoint::Url { base, .. } => config.url = Some(format!("{base}{}", self.path())),
            Endpoint::Service { namespace, name, port } => {
                config.service = Some(ServiceReference {
                    namespace: namespace.clone(),
                    name: name.clone(),
                    port: Some(i32::from(*port)),
                    path: Some(self.path()),
                });
            }
        }
        config
    }

    /// The resource and the operations that the handler reviews.
    fn rule(&self) -> RuleWithOperations {
        let options = &self.function.registration.options;
        let resource = match options.subresource {
            Some(subresource) => format!("{}/{subresource}", self.resource.plural),
            None => self.resource.plural.clone(),
        };
        let operations =
            if options.operations.is_empty() { &["CREATE", "UPDATE"] } else { options.operations };
        RuleWithOperations {
            api_groups: Some(vec![self.resource.group.clone()]),
            api_versions: Some(vec![self.resource.version.clone()]),
            resources: Some(vec![resource]),
            operations: Some(operations.iter().copied().map(String::from).collect()),
            scope: Some("*".into()),
        }
    }

    fn object_selector(&self) -> LabelSelector {
        // The object of a subresource such as `pods/exec` has no labels, so the API server must
        // send every request. The operator then reads the pod and checks the labels itself.
        if self.function.selects_by_parent() {
            return LabelSelector::default();
        }
        label_selector(&self.function.handler.filter.labels)
    }

    fn namespace_selector(&self, scope: &NamespaceFilter, endpoint: &Endpoint) -> LabelSelector {
        let mut requirements = Vec::new();
        if !scope.names.is_empty() && !scope.has_patterns() {
            requirements.push(namespace_name_requirement("In", scope.names.clone()));
        }
        // A `--namespace-selector` that does not parse was refused when the flags were checked.
        if let Ok(selector) = scope.selector.parse::<Selector>()
            && let Some(by_label) = label_selector(&selector).match_expressions
        {
            requirements.extend(by_label);
        }
        if self.skips_system_namespaces() {
            requirements.push(namespace_name_requirement("NotIn", system_namespaces(endpoint)));
        }
        if requirements.is_empty() {
            return LabelSelector::default();
        }
        LabelSelector { match_expressions: Some(requirements), ..Default::default() }
    }

    /// Whether the webhook skips `kube-system` and the operator's own namespace. A webhook for a
    /// built-in resource such as pods does, unless its handler has the option `system_namespaces`.
    /// Otherwise, while the webhook is down, the API server could refuse the very pods that would
    /// repair the cluster or restart the operator.
    fn skips_system_namespaces(&self) -> bool {
        let is_built_in =
            !self.resource.could_be_custom() || self.resource.group.ends_with(".k8s.io");
        is_built_in && self.function.registration.options.system_namespaces != Some(true)
    }
}

/// `kube-system`, and the namespace of the operator's pods.
fn system_namespaces(endpoint: &Endpoint) -> Vec<String> {
    let mut names = vec!["kube-system".to_owned()];
    if let Endpoint::Service { namespace, .. } = endpoint
        && !names.contains(namespace)
    {
        names.push(namespace.clone());
    }
    names
}

fn namespace_name_requirement(operator: &str, names: Vec<String>) -> LabelSelectorRequirement {
    LabelSelectorRequirement {
        key: NAMESPACE_NAME_LABEL.into(),
        operator: operator.into(),
        values: Some(names),
    }
}

fn label_selector(selector: &Selector) -> LabelSelector {
    // `to_json` always writes a valid LabelSelector.
    serde_json::from_value(selector.to_json()).unwrap_or_default()
}

/// The CEL conditions that a request must meet for the API server to call the webhook.
fn match_conditions(scope: &NamespaceFilter) -> Vec<MatchCondition> {
    // An update that only removes finalizers never reaches the webhook, so a deletion can finish
    // even while the operator is down.
    let mut conditions = vec![MatchCondition {
        name: "not-a-release".into(),
        expression: NOT_A_FINALIZER_REMOVAL.into(),
    }];
    // A label selector cannot express a pattern such as `team-*`, and a list of the namespaces that
    // match today would miss a new namespace. So patterns become a regular expression. Its empty
    // alternative matches a cluster-scoped object.
    if scope.has_patterns() {
        let alternatives = scope.names.join("|").replace('*', ".*").replace('?', ".");
        let expression =
            format!("!has(request.namespace) || request.namespace.matches('^(|{alternatives})$')");
        conditions.push(MatchCondition { name: "in-scope".into(), expression });
    }
    conditions
}
