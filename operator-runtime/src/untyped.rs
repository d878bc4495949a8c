//! The `resource!` macro.

/// Declares an untyped Rust type for somebody else's resource, usable wherever a `K` is.
///
/// It takes the type's name, the `apiVersion`, the plural, and `namespaced` or `cluster`. The type
/// derefs to kube's `DynamicObject`, so its fields are `metadata` and `data`. `Children` asks the
/// server for the kind.
///
/// ```
/// use operator_runtime::prelude::*;
///
/// resource!(ServiceMonitor, "monitoring.coreos.com/v1", "servicemonitors", namespaced);
///
/// let spec = json!({"endpoints": [{"port": "metrics"}]});
/// let monitor = ServiceMonitor::new("orders", json!({"spec": spec}));
/// assert_eq!(monitor.data["spec"]["endpoints"][0]["port"], "metrics");
/// let path = ServiceMonitor::url_path(&(), Some("shop"));
/// assert_eq!(path, "/apis/monitoring.coreos.com/v1/namespaces/shop/servicemonitors");
/// ```
#[macro_export]
macro_rules! resource {
    ($(#[$attribute:meta])* $name:ident, $api_version:expr, $plural:expr, namespaced $(,)?) => {
        $crate::resource!(
            @type $(#[$attribute])* $name, $api_version, $plural, NamespaceResourceScope
        );
    };
    ($(#[$attribute:meta])* $name:ident, $api_version:expr, $plural:expr, cluster $(,)?) => {
        $crate::resource!(
            @type $(#[$attribute])* $name, $api_version, $plural, ClusterResourceScope
        );
    };
    (@type $(#[$attribute:meta])* $name:ident, $api_version:expr, $plural:expr, $scope:ident) => {
        $(#[$attribute])*
        #[derive(Clone, Debug, PartialEq)]
        #[allow(missing_docs)]
        pub struct $name(pub $crate::__private::kube::api::DynamicObject);

        const _: () = {
            use ::std::{borrow::Cow, result::Result};
            use $crate::__private::{kube, serde, serde_json, untyped};

            untyped::check($api_version, $plural);

            impl $name {
                /// An object with this name. `data` holds its other members, such as `spec`.
                /// If `data` is malformed, `apply` fails and says where.
                #[allow(dead_code)]
                pub fn new(name: impl Into<String>, data: serde_json::Value) -> Self {
                    Self(untyped::object($api_version, stringify!($name), Some(name.into()), data))
                }
            }

            impl Default for $name {
                fn default() -> Self {
                    let data = serde_json::Value::Null;
                    Self(untyped::object($api_version, stringify!($name), None, data))
                }
            }

            impl ::std::ops::Deref for $name {
                type Target = kube::api::DynamicObject;

                fn deref(&self) -> &Self::Target {
                    &self.0
                }
            }

            impl ::std::ops::DerefMut for $name {
                fn deref_mut(&mut self) -> &mut Self::Target {
                    &mut self.0
                }
            }

            impl serde::Serialize for $name {
                fn serialize<S>(&self, serializer: S) -> Result<S::Ok, S::Error>
                where
                    S: serde::Serializer,
                {
                    untyped::serialize(&self.0, serializer)
                }
            }

            impl<'de> serde::Deserialize<'de> for $name {
                fn deserialize<D>(deserializer: D) -> Result<Self, D::Error>
                where
                    D: serde::Deserializer<'de>,
                {
                    serde::Deserialize::deserialize(deserializer).map(Self)
                }
            }

            impl kube::Resource for $name {
                type DynamicType = ();
                type Scope = kube::core::$scope;

                fn kind(_: &()) -> Cow<'_, str> {
                    stringify!($name).into()
                }

                fn group(_: &()) -> Cow<'_, str> {
                    untyped::split($api_version).0.into()
                }

                fn version(_: &()) -> Cow<'_, str> {
                    untyped::split($api_version).1.into()
                }

                fn plural(_: &()) -> Cow<'_, str> {
                    $plural.into()
                }

                fn meta(&self) -> &kube::api::ObjectMeta {
                    &self.0.metadata
                }

                fn meta_mut(&mut self) -> &mut kube::api::ObjectMeta {
                    &mut self.0.metadata
                }
            }
        };
    };
    ($($other:tt)*) => {
        compile_error!(
            "write resource!(TypeName, \"group/v1\", \"plural\", namespaced), \
             or `cluster` in place of `namespaced`"
        );
    };
}

/// What the macro expands to.
#[doc(hidden)]
pub mod expansion {
    use kube::api::{DynamicObject, ObjectMeta, TypeMeta};
    use serde::{Serialize, Serializer, ser::Error as _};
    use serde_json::{Map, Value};

    /// `new` returns no `Result`. So what is wrong with its data waits under this key, and fails
    /// the serialization.
    const PROBLEM: &str = "$problem";

    /// Runs at compile time.
    pub const fn check(api_version: &str, plural: &str) {
        let bytes = api_version.as_bytes();
        let mut version = bytes.len();
        while version > 0 && bytes[version - 1] != b'/' {
            version -= 1;
        }
        let has_version = version + 1 < bytes.len()
            && bytes[version] == b'v'
            && bytes[version + 1].is_ascii_digit();
        assert!(
            has_version && is_lower_case(api_version, true),
            "write the apiVersion like \"monitoring.coreos.com/v1\""
        );
        assert!(
            is_lower_case(plural, false),
            "write the plural in lower case, like \"servicemonitors\""
        );
    }

    /// Whether `text` has only lower-case letters, digits and dashes, and with `is_path` dots and
    /// slashes.
    const fn is_lower_case(text: &str, is_path: bool) -> bool {
        let (bytes, mut at) = (text.as_bytes(), 0);
        while at < bytes.len() {
            let is_punctuation = is_path && matches!(bytes[at], b'.' | b'/');
            if !matches!(bytes[at], b'a'..=b'z' | b'0'..=b'9' | b'-') && !is_punctuation {
                return false;
            }
            at += 1;
        }
        at > 0
    }

    /// The group and the version.
    pub fn split(api_version: &str) -> (&str, &str) {
        api_version.split_once('/').unwrap_or(("", api_version))
    }

    /// The object that `new` and `default` return.
    pub fn object(
        api_version: &str,
        kind: &str,
        name: Option<String>,
        data: Value,
    ) -> DynamicObject {
        let (metadata, members) = split_data(data).unwrap_or_else(|problem| {
            (ObjectMeta::default(), Map::from_iter([(PROBLEM.into(), problem.into())]))
        });
        DynamicObject {
            types: Some(TypeMeta { api_version: api_version.into(), kind: kind.into() }),
            metadata: ObjectMeta { name, ..metadata },
            data: members.into(),
        }
    }

    /// The metadata in `data`, and its other members.
    fn split_data(data: Value) -> Result<(ObjectMeta, Map<String, Value>), String> {
        let mut members = match data {
            Value::Object(members) => members,
            Value::Null => Map::new(),
            _ => return Err("`new` was given data that is no map".into()),
        };
        // `DynamicObject` has a field for these, so they would be written twice.
        members.retain(|key, _| key != "apiVersion" && key != "kind");
        let metadata = members.remove("metadata").unwrap_or(Value::Null);
        match serde_path_to_error::deserialize::<_, Option<ObjectMeta>>(metadata) {
            Ok(metadata) => Ok((metadata.unwrap_or_default(), members)),
            // serde's own message would quote the value.
            Err(error) => {
                Err(format!("`new` was given the wrong type for metadata.{}", error.path()))
            }
        }
    }

    pub fn serialize<S: Serializer>(
        object: &DynamicObject,
        serializer: S,
    ) -> Result<S::Ok, S::Error> {
        match object.data.get(PROBLEM).and_then(Value::as_str) {
            Some(problem) => Err(S::Error::custom(problem)),
            None => object.serialize(serializer),
        }
    }
}
