//! How kopf names its annotations, and how to recognise those of any kopf operator.
//!
//! kopf is the Python operator framework, and this file mirrors its rules. kopf stores the
//! *diff-base*, which is the object as kopf last handled it, and the *progress* of each handler in
//! an unfinished change. An operator that replaces a kopf operator reads both.

use base64::{Engine, prelude::BASE64_STANDARD};

use crate::{json::patch, object::Object};

pub(super) const DEFAULT_PREFIX: &str = "kopf.zalando.org";
/// The name of kopf's *marker* annotation. If an object has `<prefix>/kopf-managed`, kopf ignores
/// all annotations under that prefix.
pub const MARKER: &str = "kopf-managed";
/// The annotation that kopf writes only to cause a watch event.
pub(super) const TOUCH: &str = "touch-dummy";
/// The default name of the annotation that has the object as kopf last handled it.
pub(super) const DIFF_BASE: &str = "last-handled-configuration";

/// Kubernetes' limit for the part of an annotation's key after the slash.
const NAME_LIMIT: usize = 63;
/// The most that the hash at the end of a shortened name takes: a dash and six characters.
const HASH_LENGTH: usize = 7;
/// A Deployment copies its annotations to its ReplicaSets. To tell the ReplicaSet's own state from
/// those copies, kopf adds this to the names.
const REPLICA_SET_SUFFIX: &str = "-ofDRS";

/// An annotation whose key is `prefix/name`.
#[derive(Clone, Copy)]
pub(crate) struct Annotation<'a> {
    pub(crate) prefix: &'a str,
    pub(crate) name: &'a str,
    pub(crate) value: &'a str,
}

impl Annotation<'_> {
    pub(super) fn key(self) -> String {
        format!("{}/{}", self.prefix, self.name)
    }

    /// Whether this annotation of `object` looks like some kopf operator's.
    ///
    /// Such annotations are left out of the digests by which an operator notices that an object has
    /// changed. Those digests are stored in clusters, so this rule must never change: an upgrade
    /// would run update handlers for objects that nobody has edited.
    pub(crate) fn is_kopfs(self, object: &Object) -> bool {
        if self.prefix == DEFAULT_PREFIX || [MARKER, DIFF_BASE, TOUCH].contains(&self.name) {
            return true;
        }
        if !self.is_progress() && !self.looks_like_diff_base() {
            return false;
        }
        // The value looks like kopf's, but a user could have written it. It counts only if the
        // prefix has kopf's marker, or begins with `kopf.`, where kopf sets no marker.
        self.prefix.starts_with("kopf.") || has_marker(object, self.prefix)
    }

    /// Whether the value is a handler's progress.
    pub(super) fn is_progress(self) -> bool {
        self.value.starts_with("{\"started\":")
    }

    /// Whether the value looks like a diff-base, which kopf writes as compact JSON and a line
    /// break.
    fn looks_like_diff_base(self) -> bool {
        const STARTS: [&str; 4] = ["{\"spec\":", "{\"metadata\":", "{\"data\":", "{}"];
        self.value.ends_with("}\n") && STARTS.iter().any(|start| self.value.starts_with(start))
    }

    /// Whether kopf may have cut the name to fit. kopf writes two forms of a long key: the newer
    /// form limits the name, and the older form limits the whole key.
    pub(super) fn may_be_shortened(self) -> bool {
        let prefix_and_slash = self.prefix.len() + 1;
        let name_is_at_limit = self.name.len() == NAME_LIMIT;
        let key_is_at_limit = prefix_and_slash + self.name.len() == NAME_LIMIT;
        let prefix_leaves_no_room = prefix_and_slash + HASH_LENGTH > NAME_LIMIT;
        name_is_at_limit || key_is_at_limit || prefix_leaves_no_room
    }
}

/// The object's annotations that have a prefix.
pub(super) fn annotations(object: &Object) -> impl Iterator<Item = Annotation<'_>> {
    patch::members(object.meta("annotations")).filter_map(|(key, value)| {
        let (prefix, name) = key.split_once('/')?;
        Some(Annotation { prefix, name, value: value.as_str()? })
    })
}

/// Whether the object has kopf's [`MARKER`] under `prefix`.
pub(super) fn has_marker(object: &Object, prefix: &str) -> bool {
    object.annotation(&format!("{prefix}/{MARKER}")).is_some()
}

/// The prefix of some kopf operator that has annotated the object. A marker alone does not count,
/// because an operator that is built with this SDK may set one too.
pub fn prefix_on(object: &Object) -> Option<&str> {
    annotations(object)
        .find(|annotation| annotation.name != MARKER && annotation.is_kopfs(object))
        .map(|annotation| annotation.prefix)
}

/// The suffix of the names of kopf's annotations on this object: `-ofDRS` on a Deployment's
/// ReplicaSet, and otherwise empty.
pub(super) fn name_suffix(object: &Object) -> &'static str {
    let owners = patch::items(object.meta("ownerReferences"));
    let is_owned_by_deployment = owners.iter().any(|owner| owner["kind"] == "Deployment");
    if is_owned_by_deployment && object.kind() == Some("ReplicaSet") {
        REPLICA_SET_SUFFIX
    } else {
        ""
    }
}

/// The name of the annotation with the progress of the handler `handler_id`, on an object with this
/// [`name_suffix`].
///
/// kopf replaces the characters that a name cannot have. If the name is too long, kopf replaces its
/// end with a hash of all of it.
pub(super) fn progress_name(handler_id: &str, suffix: &str) -> String {
    let id = format!("{handler_id}{suffix}");
    let name = id.replace('/', ".").replace(['<', '>'], "_");
    if id.chars().count() <= NAME_LIMIT {
        return name;
    }
    let hash = blake2b_simd::Params::new().hash_length(4).hash(id.as_bytes());
    let hash = BASE64_STANDARD.encode(hash).replace('+', "-").replace('/', ".");
    let tail = format!("-{hash}");
    // A name must end in a letter or a digit.
    let tail = tail.trim_end_matches(['=', '-', '.']);
    name.chars().take(NAME_LIMIT - tail.len()).chain(tail.chars()).collect()
}
