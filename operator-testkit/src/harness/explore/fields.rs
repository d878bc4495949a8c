//! An object's fields, without what depends on the run or on the way there.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::{ByteString, jiff::Timestamp};
use operator_core::{name::OperatorName, plan::without_bookkeeping, syntax::path::FieldPath};
use serde_json::Value;

use super::write::NAMESPACE;

/// Each leaf by its path.
pub(super) type Fields = BTreeMap<String, Value>;

pub(super) struct Reader<'a> {
    pub(super) operator: &'a OperatorName,
    pub(super) ignored: &'a [FieldPath],
    pub(super) namespace: &'a str,
    /// Those of the run's objects.
    pub(super) uids: BTreeSet<&'a str>,
}

pub(super) fn is_time(value: &Value) -> bool {
    value.as_str().is_some_and(|text| text.parse::<Timestamp>().is_ok())
}

impl Reader<'_> {
    pub(super) fn fields(&self, object: &Value, is_secret: bool) -> Fields {
        let generation = object["metadata"]["generation"].clone();
        let mut object = without_bookkeeping(object.clone(), self.operator);
        if let Some(members) = object.as_object_mut() {
            // The items of a list lack them.
            members.retain(|key, _| key != "apiVersion" && key != "kind");
        }
        for list in ["/status/conditions", "/metadata/finalizers"] {
            if let Some(Value::Array(items)) = object.pointer_mut(list) {
                items
                    .sort_by_key(|item| item["type"].as_str().or(item.as_str()).map(str::to_owned));
            }
        }
        if is_secret && let Some(Value::Object(data)) = object.get_mut("data") {
            for value in data.values_mut() {
                let bytes = serde_json::from_value::<ByteString>(value.take()).unwrap_or_default();
                *value = bytes.0.escape_ascii().to_string().into();
            }
        }
        let mut fields = Fields::new();
        self.walk(&object, &generation, "", &mut Vec::new(), &mut fields);
        fields
    }

    fn walk(
        &self,
        value: &Value,
        generation: &Value,
        path: &str,
        keys: &mut Vec<String>,
        fields: &mut Fields,
    ) {
        if self.ignored.iter().any(|ignored| ignored.keys() == keys) {
            return;
        }
        let leaf = match value {
            Value::Null => return,
            Value::Object(members) => {
                for (key, member) in members {
                    let general = self.general(key);
                    let below = match path {
                        _ if general.contains(['.', '[']) => format!("{path}[{general:?}]"),
                        "" => general,
                        _ => format!("{path}.{general}"),
                    };
                    keys.push(key.clone());
                    self.walk(member, generation, &below, keys, fields);
                    keys.pop();
                }
                return;
            }
            Value::Array(items) => {
                for (index, item) in items.iter().enumerate() {
                    self.walk(item, generation, &format!("{path}[{index}]"), keys, fields);
                }
                return;
            }
            // Edits that come during a fault are seen as one, so a child may go through fewer
            // generations.
            _ if keys.last().is_some_and(|key| key == "observedGeneration")
                && value == generation =>
            {
                "current".into()
            }
            Value::String(text) => self.general(text).into(),
            other => other.clone(),
        };
        fields.insert(path.into(), leaf);
    }

    fn general(&self, text: &str) -> String {
        let text = text.replace(self.namespace, NAMESPACE);
        self.uids.iter().fold(text, |text, uid| {
            if text.contains(uid) { text.replace(uid, "UID") } else { text }
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn what_depends_on_the_run_is_gone() {
        let (operator, ignored) =
            (OperatorName::new("a.example.com").unwrap(), ["status.list.at".parse().unwrap()]);
        let reader = Reader {
            operator: &operator,
            ignored: &ignored,
            namespace: "test-1",
            uids: ["u-1"].into(),
        };
        let status = json!({"observedGeneration": 3, "list": [{"at": 1, "a.b": "u-1"}], "conditions": [{"type": "B"}, {"type": "A"}]});
        let object = json!({"kind": "Secret", "metadata": {"generation": 3}, "data": {"url": "ZGIudGVzdC0x"}, "status": status});
        let expected = json!({
            "data.url": "db.NAMESPACE",
            "status.conditions[0].type": "A",
            "status.conditions[1].type": "B",
            "status.list[0][\"a.b\"]": "UID",
            "status.observedGeneration": "current",
        });
        assert_eq!(json!(reader.fields(&object, true)), expected);
    }
}
