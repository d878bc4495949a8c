//! Reports on an object, in the log and as an Event.

use std::sync::atomic::Ordering;

use operator_core::{
    client::DryRun,
    events::{Note, Subject},
    object::{Object, kopf},
    planner::{Notice, RECOVERED, Severity},
    redact::one_line,
};

use crate::{
    EventPolicy,
    cluster::{Cluster, Resource},
    handler::span,
};

/// Warns once about kopf's annotations, since `on::create` would run again for objects that kopf
/// handled.
pub(super) fn notice_kopf(cluster: &Cluster, resource: &Resource, object: &Object) {
    if resource.rules.kopf.is_none()
        && let Some(prefix) = kopf::prefix_on(object).filter(|_| resource.rules.acts())
        && !cluster.kopf_noticed.swap(true, Ordering::Relaxed)
    {
        let _entered = span(object, "").entered();
        tracing::warn!(
            "a kopf operator has annotated this object, under {prefix}; its marks are left alone. \
             If this operator replaces it, pass --adopt-kopf. This is said once"
        );
    }
}

pub(super) fn publish(cluster: &Cluster, resource: &Resource, object: &Object, notice: Notice) {
    let Notice { severity, reason, handler, message, detail } = notice;
    let warning = severity > Severity::Info;
    // A success is by far the most common notice, and quotes nothing.
    let message = if reason == "Succeeded" {
        message
    } else {
        resource.rules.secrecy.values_of(object).scrub(&message)
    };
    let message = one_line(&message).into_owned();
    let detail = detail.map(|detail| format!(" ({detail})")).unwrap_or_default();
    span(object, handler.as_deref().unwrap_or_default()).in_scope(|| match severity {
        Severity::Info => tracing::info!("{message}{detail}"),
        Severity::Warning => tracing::warn!("{message}{detail}"),
        Severity::Error => tracing::error!("{message}{detail}"),
    });
    if warning || reason == RECOVERED || cluster.recorder.policy == EventPolicy::All {
        let message = handler.map(|handler| format!("{handler}: {message}")).unwrap_or(message);
        if warning {
            DryRun::warn(|| message.clone());
        }
        cluster.recorder.post(Note {
            subject: Subject::of(object),
            warning,
            reason: reason.into(),
            message,
        });
    }
}
