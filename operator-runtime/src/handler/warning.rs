//! Lets the SDK warn about an object while its handler runs, in the log and as an Event. For
//! example, `Refs` warns when a delete handler waits for a Secret that no longer exists.

use operator_core::{
    client::DryRun,
    events::{Note, Subject},
    redact::one_line,
};

use super::Context;

impl Context {
    /// Logs a warning, and posts it as an Event if the call is about a stored object.
    pub(crate) fn warn(&self, reason: &'static str, message: &str) {
        let message = self.secrets().scrub(message);
        tracing::warn!(reason, "{}", one_line(&message));
        // The command `plan` posts no Events, and shows its warnings instead.
        DryRun::warn(|| format!("{}: {message}", self.handler()));
        if let Some(cluster) = &self.call.cluster
            && let Some(scope) = &self.call.scope
        {
            cluster.recorder.post(Note {
                subject: Subject::of(&scope.object),
                warning: true,
                reason: reason.into(),
                message: format!("{}: {message}", self.handler()),
            });
        }
    }
}
