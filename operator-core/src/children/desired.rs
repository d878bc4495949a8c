//! The desired object: what a handler gives to `apply`, in the form that is digested and sent.
//!
//! That form is part of the mark's format. A change here changes the digest of every child, and so
//! has each one applied again.

use std::{borrow::Cow, io};

use base64::{Engine, prelude::BASE64_STANDARD};
use serde::Serialize;
use serde_json::{
    Value,
    ser::{CompactFormatter, Formatter, Serializer},
};

use super::bookkeeping;
use crate::{
    json::{
        digest::{Digest, Digester},
        outline::{Members, Outline},
    },
    resource::ResourceId,
};

/// The members of `metadata` that a client sets. The server sets the others.
const CLIENT_METADATA: [&str; 7] =
    ["name", "generateName", "namespace", "labels", "annotations", "finalizers", "ownerReferences"];

/// A desired object. It has no nulls, no status, no metadata that the server sets and no
/// operator's annotations, and a Secret's `stringData` is folded into its `data`.
#[derive(Clone, Debug)]
pub struct Desired<'a>(Members<'a>);

impl<'a> Desired<'a> {
    /// The text for [`parse`](Self::parse).
    pub fn serialize(object: &impl Serialize) -> serde_json::Result<Vec<u8>> {
        let mut json = Vec::with_capacity(1024);
        object.serialize(&mut Serializer::with_formatter(&mut json, WideFloats))?;
        Ok(json)
    }

    /// `None` if the text is no map, or nests more than 127 levels deep.
    pub fn parse(json: &'a [u8], resource: &ResourceId) -> Option<Self> {
        let mut outline = Outline::parse(str::from_utf8(json).ok()?)?;
        drop_nulls_and_bookkeeping(&mut outline);
        let Outline::Map(mut members) = outline else { return None };
        members.remove("status");
        if let Some(Outline::Map(metadata)) = members.get_mut("metadata") {
            metadata.retain(|key, _| CLIENT_METADATA.contains(&key));
        }
        if resource.is_secret() {
            fold_string_data(&mut members);
        }
        Some(Self(members))
    }

    /// A string at the top level, such as `kind`.
    pub fn text(&self, key: &str) -> Option<Cow<'_, str>> {
        self.0.get(key)?.as_str()
    }

    /// A string in `metadata`, such as `name`.
    pub fn meta(&self, key: &str) -> Option<Cow<'_, str>> {
        self.0.get("metadata")?.get(key)?.as_str()
    }

    /// Sets a string at the top level.
    pub fn set_text(&mut self, key: &'static str, text: &str) {
        if self.text(key).as_deref() != Some(text) {
            self.0.insert(key.into(), Outline::string(text));
        }
    }

    /// Sets a string in `metadata`, or with `None` removes it.
    pub fn set_meta(&mut self, key: &'static str, text: Option<&str>) {
        let mut metadata = self.0.take_map("metadata");
        match text {
            Some(text) => metadata.insert(key.into(), Outline::string(text)),
            None => _ = metadata.remove(key),
        }
        self.0.insert("metadata".into(), Outline::Map(metadata));
    }

    /// The digest that a mark stores as `applied`.
    pub fn digest(&self, digester: Digester<'_>) -> Digest {
        digester.of_outlines(self.0.iter())
    }

    /// The digest of all but the metadata.
    pub fn body_digest(&self, digester: Digester<'_>) -> Digest {
        digester.of_outlines(self.0.iter().filter(|(key, _)| *key != "metadata"))
    }

    /// The object as a tree, to build a request from.
    pub fn to_value(&self) -> Value {
        self.0.iter().map(|(key, value)| (key, value.to_value())).collect()
    }

    /// Whether its `spec` has a member of this name.
    pub fn has_in_spec(&self, key: &str) -> bool {
        self.0.get("spec").is_some_and(|spec| spec.get(key).is_some())
    }

    pub(super) fn has_replicas(&self) -> bool {
        self.has_in_spec("replicas")
    }

    pub(super) fn members(&self) -> &Members<'a> {
        &self.0
    }
}

/// Writes an `f32` with the digits that it has as an `f64`. Digests are defined on a `Value`, which
/// has no other floats.
struct WideFloats;

impl Formatter for WideFloats {
    fn write_f32<W: ?Sized + io::Write>(&mut self, out: &mut W, number: f32) -> io::Result<()> {
        CompactFormatter.write_f64(out, number.into())
    }
}

fn drop_nulls_and_bookkeeping(value: &mut Outline<'_>) {
    match value {
        Outline::Scalar(_) => {}
        Outline::List(items) => items.iter_mut().for_each(drop_nulls_and_bookkeeping),
        Outline::Map(members) => members.retain(|key, member| {
            drop_nulls_and_bookkeeping(member);
            if key == "metadata" {
                drop_bookkeeping(member);
            }
            !member.is_null()
        }),
    }
}

fn drop_bookkeeping(metadata: &mut Outline<'_>) {
    let Outline::Map(metadata) = metadata else { return };
    let Some(annotations) = metadata.get_mut("annotations") else { return };
    let bookkeeping = bookkeeping::among(&annotations.to_value());
    if let Outline::Map(annotations) = annotations {
        annotations.retain(|key, _| !bookkeeping.iter().any(|found| found == key));
    }
}

/// The server moves `stringData` into `data`. An apply of `stringData` would own no stored field,
/// so it could neither notice a change of one nor remove one.
fn fold_string_data(secret: &mut Members<'_>) {
    let Some(Outline::Map(texts)) = secret.remove("stringData") else { return };
    let mut data = secret.take_map("data");
    for (key, text) in texts.iter() {
        // What is no string goes to the server as it is, which refuses it by name.
        let encoded = match text.as_str() {
            Some(text) => Outline::string(&BASE64_STANDARD.encode(&*text)),
            None => text.clone(),
        };
        data.insert(key.to_owned().into(), encoded);
    }
    secret.insert("data".into(), Outline::Map(data));
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::json::digest::DigestKey;

    fn normalized(plural: &str, object: Value) -> Value {
        let json = Desired::serialize(&object).unwrap();
        Desired::parse(&json, &ResourceId::new("", "v1", plural)).unwrap().to_value()
    }

    #[test]
    fn what_the_server_sets_goes_and_string_data_is_folded() {
        let metadata = json!({"name": "a", "uid": "u", "labels": null});
        let secret = json!({
            "metadata": metadata, "status": {}, "data": {"a": "eA==", "b": "eA=="},
            "stringData": {"b": "y"},
        });
        assert_eq!(
            normalized("secrets", secret),
            json!({"metadata": {"name": "a"}, "data": {"a": "eA==", "b": "eQ=="}})
        );
    }

    #[test]
    fn bookkeeping_goes_at_any_depth_and_users_keys_and_labels_stay() {
        let template = |annotations| {
            let labels = json!({"app": "db", "op.io/parent-uid": "u"});
            let metadata = json!({"labels": labels, "annotations": annotations});
            json!({"spec": {"template": {"metadata": metadata}}})
        };
        let given =
            template(json!({"team": "a", "dns.io/record": "A", "op.io/record": "{\"v\":1}"}));
        assert_eq!(normalized("pods", given), template(json!({"team": "a", "dns.io/record": "A"})));
    }

    #[test]
    fn the_digest_is_that_of_format_1_whatever_the_order_and_the_spelling() {
        #[derive(Serialize)]
        struct Unsorted {
            z: f32,
            a: Value,
        }
        let a = json!([1.0, -2, 2.5, 1e30, u64::MAX, "é\n\"", null, true, {"\\": {}}, []]);
        let object = Unsorted { z: 0.1, a };
        let key = DigestKey::default();
        let json = Desired::serialize(&object).unwrap();
        let desired = Desired::parse(&json, &ResourceId::new("", "v1", "pods")).unwrap();
        let of_value = key.salted("u").of(Some(&serde_json::to_value(object).unwrap()));
        assert_eq!(desired.digest(key.salted("u")), of_value);
    }
}
