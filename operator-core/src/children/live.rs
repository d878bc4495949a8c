//! What is known of a live object of a child kind: its content, its mark, and who set its fields.

use std::sync::Arc;

use serde_json::Value;

use crate::{
    json::{self, Reader},
    name::OperatorName,
    object::Object,
    stored::mark::Mark,
};

/// An object of a child kind, whoever's it is.
#[derive(Clone, Debug)]
pub struct LiveChild {
    /// The object, without `managedFields`.
    pub object: Object,
    /// Our operator's mark on it, if that names this object.
    pub mark: Option<Mark>,
    /// The part of its `managedFields` that the store keeps too.
    pub managers: Managers,
    /// All of its `managedFields` as a JSON list, if it was just read from the server. `None` if it
    /// comes from the store, which may lag.
    pub managed_fields: Option<Box<str>>,
}

/// Who set an object's fields, from its `managedFields`. It stays text, since it is long and the
/// store keeps one for each child.
#[derive(Clone, Debug, Default)]
pub struct Managers {
    /// The field set (`fieldsV1`) of our own server-side apply; `None` if there is no such entry.
    pub our_fields: Option<Arc<str>>,
    /// The other entries as a JSON list, without those for the status; `None` if there are none.
    pub others: Option<Box<str>>,
}

/// The members of a `managedFields` entry that say whose it is, and its field set.
#[derive(Default)]
struct EntryHead<'a> {
    is_our_name: bool,
    is_apply: bool,
    is_for_status: bool,
    fields: Option<&'a str>,
}

impl<'a> EntryHead<'a> {
    fn read(entry: &'a str, operator: &OperatorName) -> Option<Self> {
        let mut head = Self::default();
        Reader::whole(entry, |reader| {
            reader.map(|reader, key| {
                match &*key {
                    "manager" => head.is_our_name = reader.string()? == operator.as_str(),
                    "operation" => head.is_apply = reader.string()? == "Apply",
                    "subresource" => head.is_for_status = reader.string()? == "status",
                    "fieldsV1" => head.fields = Some(reader.skip()?),
                    _ => _ = reader.skip()?,
                }
                Some(())
            })
        })?;
        Some(head)
    }
}

impl Managers {
    /// Reads the JSON of `managedFields`. `share` stores our field set, which is the same for most
    /// children of a kind.
    pub fn read(
        managed_fields: &str,
        operator: &OperatorName,
        share: impl Fn(&str) -> Arc<str>,
    ) -> Self {
        // Without entries the child is applied once, which is the safe reading of malformed ones.
        let entries = Reader::whole(managed_fields, |list| list.list(Reader::skip));
        let mut managers = Self::default();
        let mut others = Vec::new();
        for entry in entries.unwrap_or_default() {
            match EntryHead::read(entry, operator) {
                Some(head) if head.is_for_status => {}
                Some(head) if head.is_our_name && head.is_apply => {
                    managers.our_fields = head.fields.map(&share);
                }
                Some(_) => others.push(entry),
                None => {}
            }
        }
        if !others.is_empty() {
            managers.others = Some(format!("[{}]", others.join(",")).into());
        }
        managers
    }

    /// The entries of others.
    pub(super) fn other_entries(&self) -> Vec<Value> {
        entries_in(self.others.as_deref())
    }

    /// The entry of whoever wrote our mark, if that was not this operator: a controller that copies
    /// annotations, a backup tool, or `kubectl rollout undo`.
    pub(super) fn foreign_writer_of_mark(&self, operator: &OperatorName) -> Option<Value> {
        let others = self.others.as_deref()?;
        let field = format!("\"f:{}\"", operator.mark());
        if !others.contains(&field) || self.our_fields.as_ref().is_some_and(|f| f.contains(&field))
        {
            return None;
        }
        let field = field.trim_matches('"');
        let mut writers = self.other_entries();
        writers.retain(|entry| entry["fieldsV1"]["f:metadata"]["f:annotations"][field].is_object());
        if writers.iter().any(|entry| is_ours(entry, operator)) {
            return None;
        }
        writers.pop()
    }
}

/// Whether an entry is from any of this operator's writes: an apply, a create or a patch.
pub(super) fn is_ours(entry: &Value, operator: &OperatorName) -> bool {
    let suffix = entry["manager"].as_str().and_then(|name| name.strip_prefix(operator.as_str()));
    matches!(suffix, Some("" | "-children"))
}

fn entries_in(list: Option<&str>) -> Vec<Value> {
    match list.and_then(json::parse) {
        Some(Value::Array(entries)) => entries,
        _ => Vec::new(),
    }
}

impl LiveChild {
    /// An object from the store.
    pub fn stored(object: Object, managers: Managers, operator: &OperatorName) -> Self {
        let mark = Mark::on(&object, operator);
        Self { object, mark, managers, managed_fields: None }
    }

    /// An object from the server, with the JSON of its `managedFields`.
    pub fn fresh(object: Object, managed_fields: Option<&str>, operator: &OperatorName) -> Self {
        let managed_fields = managed_fields.unwrap_or("[]");
        let managers = Managers::read(managed_fields, operator, |fields| fields.into());
        let stored = Self::stored(object, managers, operator);
        Self { managed_fields: Some(managed_fields.into()), ..stored }
    }

    /// Whether it was just read from the server.
    pub fn is_fresh(&self) -> bool {
        self.managed_fields.is_some()
    }

    /// All of its `managedFields` entries. It must be [fresh](Self::is_fresh).
    pub(super) fn entries(&self) -> Vec<Value> {
        entries_in(self.managed_fields.as_deref())
    }

    /// The field set of our own apply, as a tree.
    pub fn our_fields(&self) -> Option<Value> {
        json::parse(self.managers.our_fields.as_deref()?)
    }

    /// Whether its mark may belong to an object of another kind with the same name. A mark of
    /// format 1 names no kind, so it is believed only if this operator wrote it here.
    pub(super) fn may_have_a_copied_mark(&self, operator: &OperatorName) -> bool {
        self.mark.as_ref().is_some_and(|mark| mark.kind.is_none())
            && self.managers.foreign_writer_of_mark(operator).is_some()
    }
}
