//! The code in the docs is compiled as doc tests.
#![cfg(doctest)]

#[doc = include_str!("../../README.md")]
mod readme {}

// The code of docs/tutorial.md is compiled by builds.rs, in the crate that it is meant for.

#[doc = include_str!("../../docs/adopting-kopf.md")]
mod adopting_kopf {}

#[doc = include_str!("../../docs/children.md")]
mod children {}

#[doc = include_str!("../../docs/crds.md")]
mod crds {}

#[doc = include_str!("../../docs/credentials.md")]
mod credentials {}

#[doc = include_str!("../../docs/errors.md")]
mod errors {}

#[doc = include_str!("../../docs/explore.md")]
mod explore {}

#[doc = include_str!("../../docs/filters.md")]
mod filters {}

#[doc = include_str!("../../docs/from-kopf.md")]
mod from_kopf {}

#[doc = include_str!("../../docs/from-kube-rs.md")]
mod from_kube_rs {}

#[doc = include_str!("../../docs/from-kubebuilder.md")]
mod from_kubebuilder {}

#[doc = include_str!("../../docs/handlers.md")]
mod handlers {}

#[doc = include_str!("../../docs/limits.md")]
mod limits {}

#[doc = include_str!("../../docs/members.md")]
mod members {}

#[doc = include_str!("../../docs/vary.md")]
mod vary {}

#[doc = include_str!("../../docs/jobs.md")]
mod jobs {}

#[doc = include_str!("../../docs/restarts.md")]
mod restarts {}

#[doc = include_str!("../../docs/monitoring.md")]
mod monitoring {}

#[doc = include_str!("../../docs/permissions.md")]
mod permissions {}

#[doc = include_str!("../../docs/plan.md")]
mod plan {}

#[doc = include_str!("../../docs/recipes.md")]
mod recipes {}

#[doc = include_str!("../../docs/related-objects.md")]
mod related_objects {}

#[doc = include_str!("../../docs/running.md")]
mod running {}

#[doc = include_str!("../../docs/state.md")]
mod state {}

#[doc = include_str!("../../docs/status.md")]
mod status {}

#[doc = include_str!("../../docs/steps.md")]
mod steps {}

#[doc = include_str!("../../docs/testing.md")]
mod testing {}

#[doc = include_str!("../../docs/timers.md")]
mod timers {}

#[doc = include_str!("../../docs/webhooks.md")]
mod webhooks {}
