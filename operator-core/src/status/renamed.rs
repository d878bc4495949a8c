//! Writes a renamed field of the status under the name that is stored.
//!
//! Say a release of the operator renames `net` to `network`, with a serde alias. Its results have
//! the new name, while a stored status has the old name, and a status cannot have both. Moving the
//! field would take it from its field managers, and would hide it from the earlier release after a
//! rollback. So the stored field stays where it is, and the result is given the old name.

use std::borrow::Cow;

use serde_json::Value;

use super::{StatusPatch, Variant};
use crate::{json::patch, schema::aliases};

/// A stored value and its schema.
#[derive(Clone, Copy)]
struct Stored<'a> {
    value: &'a Value,
    schema: &'a Value,
}

impl<'a> Stored<'a> {
    /// The name to write the field `name` under: the alias that this stored map uses for the field,
    /// or else `name` itself.
    fn name_of(self, name: &str) -> String {
        let mut aliases = aliases(self.schema);
        let stored = aliases.find(|(alias, main)| *main == name && !self.value[alias].is_null());
        stored.map_or(name, |(alias, _)| alias).to_owned()
    }

    fn member(self, name: &str) -> Self {
        let schema = &self.schema["properties"];
        let schema = schema.get(name).unwrap_or(&self.schema["additionalProperties"]);
        Self { value: &self.value[name], schema }
    }

    /// Whether this value has a field that is stored under an alias, at any depth.
    fn has_an_alias(self) -> bool {
        match self.value {
            Value::Array(_) => self.first_item().has_an_alias(),
            Value::Object(fields) => {
                aliases(self.schema).any(|(alias, _)| fields.contains_key(alias))
                    || fields.keys().any(|name| self.member(name).has_an_alias())
            }
            _ => false,
        }
    }

    /// The first item of a stored list. A list is replaced whole, so its items cannot be paired
    /// with the new items. All new items take the names that this first item uses.
    fn first_item(self) -> Self {
        Self { value: &self.value[0], schema: &self.schema["items"] }
    }

    /// A copy of `returned` in which each field has the name that the stored value uses for it.
    fn rename(self, returned: &Value) -> Value {
        match returned {
            Value::Array(items) => {
                items.iter().map(|item| self.first_item().rename(item)).collect()
            }
            Value::Object(_) => {
                let fields = patch::members(returned).map(|(name, field)| {
                    // An edit with both names, like `{"net": null, "network": {..}}`, moves the
                    // field on purpose, so its names are left as they are.
                    let mut name_in_status = self.name_of(name);
                    if returned.get(&name_in_status).is_some() {
                        name_in_status.clone_from(name);
                    }
                    let name = name_in_status;
                    let field = self.member(&name).rename(field);
                    (name, field)
                });
                fields.collect()
            }
            _ => returned.clone(),
        }
    }

    /// Rewrites the path of each enum in `variants` to the names that the stored value uses.
    fn rename_paths(self, variants: &mut [Variant]) {
        for variant in variants {
            let mut parent = self;
            for key in &mut variant.path {
                *key = parent.name_of(key).into();
                parent = parent.member(key);
            }
        }
    }
}

impl StatusPatch {
    /// This patch with the names that `status` has for renamed fields.
    pub(crate) fn with_names_of(&self, status: &Value, schema: Option<&Value>) -> Cow<'_, Self> {
        let stored = Stored { value: status, schema: schema.unwrap_or(&Value::Null) };
        if schema.is_none() || self.is_for_conditions() || !stored.has_an_alias() {
            return Cow::Borrowed(self);
        }
        let mut renamed = self.clone();
        match &mut renamed {
            Self::Merge(change, variants) => {
                *change = stored.rename(change);
                stored.rename_paths(variants);
            }
            Self::Own(result) => {
                result.fields = stored.rename(&result.fields);
                result.key = result.key.as_deref().map(|key| stored.name_of(key));
                stored.rename_paths(&mut result.variants);
            }
            Self::Replace(key, value) => {
                *key = stored.name_of(key);
                *value = stored.member(key).rename(value);
            }
            Self::Displace(keys) => *keys = keys.iter().map(|key| stored.name_of(key)).collect(),
            _ => {}
        }
        Cow::Owned(renamed)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::status::{OwnedResult, Target};

    /// `network` was `net`, and each of its `ports` has a `number` that was `n`.
    fn applied(patch: StatusPatch, owned: Value) -> Value {
        let alias_of = |name| json!({"description": format!("Another name for `{name}`.")});
        let port = json!({"properties": {"number": {}, "n": alias_of("number")}});
        let network = json!({"properties": {"ports": {"items": port}}});
        let mut net = alias_of("network");
        patch::merge(&mut net, &network);
        let schema = json!({"properties": {"network": network, "net": net}});

        let mut status = json!({"net": {"id": "x", "ip": "old", "ports": [{"n": 1}]}});
        let target = Target { schema: Some(&schema), owned: Some(&owned), ..Target::default() };
        patch.apply(&mut status, &target);
        status
    }

    #[test]
    fn a_result_is_merged_into_the_field_under_its_old_name() {
        let result = json!({"network": {"ip": "new", "ports": [{"number": 2}, {"number": 3}]}});
        assert_eq!(
            applied(StatusPatch::Merge(result, Vec::new()), Value::Null),
            json!({"net": {"id": "x", "ip": "new", "ports": [{"n": 2}, {"n": 3}]}})
        );
    }

    #[test]
    fn a_reconciler_removes_only_its_own_part_of_that_field() {
        let result = OwnedResult::new(json!({"network": {"ip": "new"}}), Vec::new(), None);
        assert_eq!(
            applied(StatusPatch::Own(result), json!({"f:net": {"f:ip": {}, "f:ports": {}}})),
            json!({"net": {"id": "x", "ip": "new"}})
        );
    }

    #[test]
    fn an_edit_with_both_names_moves_the_field() {
        let edit = StatusPatch::Merge(json!({"net": null, "network": {"id": "y"}}), Vec::new());
        assert_eq!(applied(edit, Value::Null), json!({"network": {"id": "y"}}));
    }

    #[test]
    fn a_replacement_and_a_removal_reach_the_old_name() {
        let replace = |value| applied(StatusPatch::Replace("network".into(), value), Value::Null);
        assert_eq!(replace(json!({"ip": "new"})), json!({"net": {"ip": "new"}}));
        assert_eq!(replace(Value::Null), json!({}));
    }
}
