//! Tells people what happens to an object, in the log and as a Kubernetes Event.
//!
//! A message may quote a handler's error or the server's answer, so the object's secret values are
//! scrubbed from it first.

use std::sync::{Arc, atomic::Ordering};

use operator_core::{
    client::DryRun,
    events::{Note, Subject},
    object::{Object, kopf, writers},
    planner::{Notice, Reason, Severity},
    redact::one_line,
};

use super::Pass;
use crate::{
    EventPolicy,
    cluster::{Cluster, Resource},
    handler::span,
};

/// Warns, once for the whole process, if an object has the annotations of kopf, the Python
/// framework. Without `--adopt-kopf`, `on::create` runs again for objects that kopf has handled.
pub(super) fn warn_of_kopf(cluster: &Cluster, resource: &Resource, object: &Object) {
    if resource.rules.kopf.is_some() {
        return;
    }
    let Some(prefix) = kopf::prefix_on(object) else { return };
    // If the resource has only `on::event` handlers, no handler would repeat kopf's work.
    if !resource.rules.acts() {
        return;
    }
    let has_warned = cluster.kopf_noticed.swap(true, Ordering::Relaxed);
    if !has_warned {
        let _entered = span(object, "").entered();
        tracing::warn!(
            "a kopf operator has annotated this object, under {prefix}; its marks are left alone. \
             If this operator replaces it, pass --adopt-kopf. This is said once"
        );
    }
}

impl Pass<'_> {
    /// Publishes the queued warnings about writes that another controller keeps undoing. Cached
    /// objects have no `managedFields`, so the object is fetched once to name that controller.
    pub(super) async fn name_the_rival(&mut self) {
        let object = self.cluster.api.get_optional(&self.object_path()).await.ok().flatten();
        let object = object.unwrap_or_default();
        let rivals = writers::last_foreign_writers(&object, &self.cluster.name);
        let rivals: Vec<_> = rivals.iter().map(|rival| format!("{rival:?}")).collect();
        for mut notice in std::mem::take(&mut self.about_a_rival) {
            if !rivals.is_empty() {
                notice.message += &format!("; the last other writer was {}", rivals.join(" or "));
            }
            publish(self.cluster, self.resource, &self.object, notice);
        }
    }
}

/// A notice about the handler with the key `handler`.
pub(super) fn about(handler: &Arc<str>, reason: Reason, message: String) -> Notice {
    Notice::new(reason, Some(handler.clone()), message)
}

/// Logs a notice. It also becomes an Event if it is a warning, an error or a recovery from those,
/// or if the operator posts all Events. The notice's `detail` goes only into the log.
pub(super) fn publish(cluster: &Cluster, resource: &Resource, object: &Object, notice: Notice) {
    let Notice { reason, handler, mut message, detail } = notice;
    let severity = reason.severity();
    // A success is by far the most common notice, and quotes nothing.
    if reason != Reason::Succeeded {
        message = resource.rules.secrecy.values_of(object).scrub(&message);
    }
    let message = one_line(&message).into_owned();
    let detail = match detail {
        Some(detail) => format!(" ({detail})"),
        None => String::new(),
    };
    span(object, handler.as_deref().unwrap_or("")).in_scope(|| match severity {
        Severity::Info => tracing::info!("{message}{detail}"),
        Severity::Warning => tracing::warn!("{message}{detail}"),
        Severity::Error => tracing::error!("{message}{detail}"),
    });

    let is_warning = severity > Severity::Info;
    let is_event = is_warning
        || reason == Reason::HandlerRecovered
        || cluster.recorder.policy == EventPolicy::All;
    if !is_event {
        return;
    }
    let message = match handler {
        Some(handler) => format!("{handler}: {message}"),
        None => message,
    };
    if is_warning {
        // The command `plan` posts no Events, and shows its warnings instead.
        DryRun::warn(|| message.clone());
    }
    let subject = Subject::of(object);
    let note = Note { subject, warning: is_warning, reason: reason.as_str().into(), message };
    cluster.recorder.post(note);
}
