//! Generates a Helm chart from the same objects that the command `manifests` prints.
//!
//! A chart learns two things only when it is installed: its own namespace, and the namespaces to
//! watch. So the objects are generated with made-up namespace names, [`RELEASE_NAMESPACE`] and
//! [`WATCHED_NAMESPACE`], which `template.rs` then replaces with Helm actions.
//!
//! An operator that watches all namespaces needs other objects than one that watches a list, such
//! as a ClusterRole instead of Roles. So the objects are generated once for each case, and each
//! template chooses between its two variants by the value `watchNamespaces`.

mod size;
mod slots;
mod template;
mod values;

use std::collections::BTreeMap;

use operator_core::schema::remove_descriptions;
use serde_json::{Value, json};

use self::{
    template::{RELEASE_NAMESPACE, SLOT_PREFIX, WATCHED_NAMESPACE},
    values::Scope,
};
use super::{Files, Installation, Rollout, installation::Purpose, manifest::CRD_KIND, yaml};
use crate::{Error, config::Config, registry::Registry};

/// The Helm condition for the rollback hook: the chart installs the CRDs, and Helm is talking to a
/// cluster. Under `helm template`, `lookup` finds nothing, so the hook is left out. Otherwise a
/// tool that applies that output, and runs no Helm hooks, would start the hook's Job at each apply.
const HAS_CRDS_AND_A_CLUSTER: &str =
    r#"and .Values.crds.enabled (lookup "v1" "ServiceAccount" .Release.Namespace "")"#;

/// What becomes of the descriptions in the chart's CRDs.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Descriptions {
    Kept,
    Removed,
}

/// The chart's files, and the warnings about its permissions and its size. `version` is the
/// operator's version.
pub(crate) fn files(
    mut config: Config,
    registry: &Registry,
    given_rollout: &Rollout,
    version: &str,
    descriptions: Descriptions,
) -> Result<(Files, Vec<String>), Error> {
    check_no_reserved_words(&Installation::new(&config, registry, given_rollout)?)?;

    // The chart always has the templates for monitoring. Its values switch them on and off.
    let mut rollout = given_rollout.clone();
    rollout.service_monitor = cfg!(feature = "metrics");
    rollout.prometheus_rule = cfg!(feature = "metrics");
    config.own_namespace = Some(RELEASE_NAMESPACE.into());
    replace_flag(&mut rollout, "--own-namespace", RELEASE_NAMESPACE);

    if registry.specs().any(|spec| spec.has_paceable_children()) {
        for (flag, _) in values::RESTART_FLAGS {
            // The template gives the flag the chart's value, whose default is what `chart` was given.
            replace_flag(&mut rollout, flag, values::FROM_VALUE);
        }
    }

    let scope = scope(&config, &rollout);
    let user_chooses_namespaces = matches!(scope, Scope::Value { .. });
    if user_chooses_namespaces {
        // The template repeats this argument for each watched namespace, so it is left out when the
        // chart watches all namespaces.
        replace_flag(&mut rollout, "--namespace", WATCHED_NAMESPACE);
        config.namespaces.names.clear();
    }
    // `for_all` has the objects for an empty `watchNamespaces`, and `for_listed` has those for a
    // list of namespaces. If the chart's user cannot choose the namespaces, the two are the same.
    let mut for_all = Installation::for_helm(&config, registry, &rollout)?;
    if user_chooses_namespaces {
        config.namespaces.names = vec![WATCHED_NAMESPACE.into()];
    }
    let mut for_listed = Installation::for_helm(&config, registry, &rollout)?;
    if descriptions == Descriptions::Removed {
        for (_, manifest) in for_all.manifests.iter_mut().chain(&mut for_listed.manifests) {
            if manifest.kind == CRD_KIND {
                remove_descriptions(&mut manifest.json);
            }
        }
    }

    let mut files = templates(&for_all, &for_listed)?;
    files.insert("Chart.yaml".into(), chart_yaml(registry, version)?);
    files.extend(values::files(&config, registry, given_rollout, &scope)?);
    let mut warnings = for_listed.warnings;
    warnings.extend(size::warning(&files, &for_all, descriptions)?);
    Ok((files, warnings))
}

/// Fails if the user's own text, such as a description in a CRD, contains one of the chart's
/// placeholders. That text would be replaced with a Helm action too.
fn check_no_reserved_words(installation: &Installation) -> Result<(), Error> {
    let text: String = installation.objects().map(Value::to_string).collect();
    for word in [RELEASE_NAMESPACE, WATCHED_NAMESPACE, SLOT_PREFIX, values::FROM_VALUE] {
        if text.contains(word) {
            return Err(Error::Setup(format!(
                "a description, a name or a flag has {word:?}, which `chart` reserves; reword it"
            )));
        }
    }
    Ok(())
}

/// Replaces each `flag=..` among the container's arguments with a single `flag=value` at the end.
fn replace_flag(rollout: &mut Rollout, flag: &str, value: &str) {
    let prefix = format!("{flag}=");
    rollout.arguments.retain(|argument| !argument.starts_with(&prefix));
    rollout.arguments.push(format!("{prefix}{value}"));
}

/// Whether the chart's user chooses the watched namespaces, or the flags of `chart` have fixed
/// them. The list `watchNamespaces` can neither replace a pattern nor be combined with
/// `--all-namespaces`. So either of those fixes the namespaces.
fn scope(config: &Config, rollout: &Rollout) -> Scope {
    let has_all_namespaces_flag =
        rollout.arguments.iter().any(|argument| argument == "--all-namespaces");
    if config.namespaces.has_patterns() || has_all_namespaces_flag {
        Scope::Fixed
    } else {
        Scope::Value { default: config.namespaces.names.clone() }
    }
}

fn chart_yaml(registry: &Registry, version: &str) -> Result<String, Error> {
    yaml(&json!({
        "apiVersion": "v2",
        "name": registry.name.dashed(),
        "version": version,
        "appVersion": version,
        "description": format!("The operator {}", registry.name.as_str()),
    }))
}

/// The folder `templates/`, with a file for each object that is in either installation.
fn templates(for_all: &Installation, for_listed: &Installation) -> Result<Files, Error> {
    let mut by_file_name = BTreeMap::new();
    for (purpose, manifest) in &for_all.manifests {
        let variants = by_file_name.entry(manifest.file_name()).or_insert(Variants::new(*purpose));
        variants.for_all = slots::template_of(manifest)?;
    }
    for (purpose, manifest) in &for_listed.manifests {
        let variants = by_file_name.entry(manifest.file_name()).or_insert(Variants::new(*purpose));
        variants.for_listed = slots::template_of(manifest)?;
    }

    let mut files = Files::new();
    for (file_name, variants) in by_file_name {
        files.insert(format!("templates/{file_name}"), variants.file());
    }
    Ok(files)
}

/// The two templates of one object. A template is empty if the object does not exist in that case.
struct Variants {
    purpose: Purpose,
    /// The template that is used if `watchNamespaces` is empty.
    for_all: String,
    /// The template that is used if `watchNamespaces` lists namespaces.
    for_listed: String,
}

impl Variants {
    fn new(purpose: Purpose) -> Self {
        Self { purpose, for_all: String::new(), for_listed: String::new() }
    }

    /// The text of the object's file. An optional object, such as a CRD, is wrapped in a test of
    /// its `enabled` value.
    fn file(&self) -> String {
        let text = self.chosen_by_scope();
        let section = match self.purpose {
            Purpose::Crds => "crds",
            Purpose::ServiceMonitor => "serviceMonitor",
            Purpose::PrometheusRule => "prometheusRule",
            Purpose::RollbackHook => return helm_if(HAS_CRDS_AND_A_CLUSTER, &text),
            Purpose::Operator => return text,
        };
        helm_if(&format!(".Values.{section}.enabled"), &text)
    }

    /// One template that chooses between the two variants by the value `watchNamespaces`.
    fn chosen_by_scope(&self) -> String {
        let Self { for_all, for_listed, .. } = self;
        if for_all == for_listed {
            for_all.clone()
        } else if for_all.is_empty() {
            helm_if(".Values.watchNamespaces", for_listed)
        } else if for_listed.is_empty() {
            helm_if("not .Values.watchNamespaces", for_all)
        } else {
            helm_if(".Values.watchNamespaces", &[for_listed, "{{- else }}\n", for_all].concat())
        }
    }
}

/// Puts `lines` between Helm's `if` and `end`.
fn helm_if(condition: &str, lines: &str) -> String {
    ["{{- if ", condition, " }}\n", lines, "{{- end }}\n"].concat()
}
