//! The `resource!` macro, for a resource that has no Rust type, such as another project's CRD.
//!
//! kube's `DynamicObject` can hold any object, but its type does not say which resource the object
//! is of. The SDK must know that from the type alone, as in `Children<ServiceMonitor>`. So the
//! macro wraps a `DynamicObject` in a new type, and implements kube's `Resource` for that type.
//!
//! The macro's output is compiled in the user's crate. All of its logic is in the functions of
//! `expansion`, which that output calls as `__private::untyped`.

/// Declares a Rust type for another project's resource, whose fields stay plain JSON. Use it
/// wherever a type like `Pod` can be used.
///
/// It takes the type's name, the `apiVersion`, the plural, and `namespaced` or `cluster`. The type
/// derefs to kube's `DynamicObject`, so its fields are `metadata` and `data`. The name need not be
/// the resource's kind, since `Children` asks the API server for the kind.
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
    // The two rules above lead here, with `$scope` set to kube's type for the resource's scope.
    (@type $(#[$attribute:meta])* $name:ident, $api_version:expr, $plural:expr, $scope:ident) => {
        $(#[$attribute])*
        #[derive(Clone, Debug, PartialEq)]
        #[allow(missing_docs)]
        pub struct $name(pub $crate::__private::kube::api::DynamicObject);

        // This block keeps the imports out of the user's module. It is evaluated at compile time,
        // so a bad apiVersion or plural is a compile error.
        const _: () = {
            use ::std::{borrow::Cow, result::Result};
            use $crate::__private::{kube, serde, serde_json, untyped};

            untyped::check_arguments($api_version, $plural);

            impl $name {
                /// An object with this name. `data` holds its other members, such as `spec`.
                /// If `data` is malformed, `apply` fails and says where.
                #[allow(dead_code)]
                pub fn new(name: impl Into<String>, data: serde_json::Value) -> Self {
                    let kind = stringify!($name);
                    Self(untyped::new_object($api_version, kind, Some(name.into()), data))
                }
            }

            impl Default for $name {
                fn default() -> Self {
                    let data = serde_json::Value::Null;
                    Self(untyped::new_object($api_version, stringify!($name), None, data))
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
                    untyped::group_of($api_version).into()
                }

                fn version(_: &()) -> Cow<'_, str> {
                    untyped::version_of($api_version).into()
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
    // Any other input is a mistake, so say what to write.
    ($($other:tt)*) => {
        compile_error!(
            "write resource!(TypeName, \"group/v1\", \"plural\", namespaced), \
             or `cluster` in place of `namespaced`"
        );
    };
}

/// The functions that the macro's output calls. They are public only because that output is in the
/// user's crate.
#[doc(hidden)]
pub mod expansion {
    use kube::api::{DynamicObject, ObjectMeta, TypeMeta};
    use serde::{Serialize, Serializer, ser::Error as _};
    use serde_json::{Map, Value};

    /// Where an object keeps the error for malformed data.
    ///
    /// The generated `new` returns no `Result`, so it cannot refuse data such as `{"metadata": 1}`.
    /// It stores the error's text under this key of the object's data instead. When the handler
    /// applies the object, [`serialize`] finds the key and fails with that text.
    const ERROR_KEY: &str = "$problem";

    /// Panics if the macro was given a malformed apiVersion or plural. The macro calls this
    /// function in a constant, where a panic is a compile error.
    ///
    /// A `const fn` cannot use iterators, so the checks below loop over bytes.
    pub const fn check_arguments(api_version: &str, plural: &str) {
        assert!(
            ends_in_version(api_version) && is_lower_case_name(api_version, b"-./"),
            "write the apiVersion like \"monitoring.coreos.com/v1\""
        );
        assert!(
            is_lower_case_name(plural, b"-"),
            "write the plural in lower case, like \"servicemonitors\""
        );
    }

    /// Whether the part after the last slash begins with `v` and a digit, as `v1beta1` does. An
    /// apiVersion of the core group has no slash, so all of it is the version.
    const fn ends_in_version(api_version: &str) -> bool {
        let bytes = api_version.as_bytes();
        let mut version_start = bytes.len();
        while version_start > 0 && bytes[version_start - 1] != b'/' {
            version_start -= 1;
        }
        let (_group, version) = bytes.split_at(version_start);
        matches!(version, [b'v', b'0'..=b'9', ..])
    }

    /// Whether `text` is not empty, and has only lower-case letters, digits and `punctuation`.
    const fn is_lower_case_name(text: &str, punctuation: &[u8]) -> bool {
        let mut unchecked = text.as_bytes();
        while let [byte, rest @ ..] = unchecked {
            if !byte.is_ascii_lowercase() && !byte.is_ascii_digit() && !contains(punctuation, *byte)
            {
                return false;
            }
            unchecked = rest;
        }
        !text.is_empty()
    }

    const fn contains(mut bytes: &[u8], wanted: u8) -> bool {
        while let [byte, rest @ ..] = bytes {
            if *byte == wanted {
                return true;
            }
            bytes = rest;
        }
        false
    }

    /// `apps` for `apps/v1`. The core group, as in `v1`, has the empty name.
    pub fn group_of(api_version: &str) -> &str {
        match api_version.split_once('/') {
            Some((group, _version)) => group,
            None => "",
        }
    }

    /// `v1` for both `apps/v1` and `v1`.
    pub fn version_of(api_version: &str) -> &str {
        match api_version.split_once('/') {
            Some((_group, version)) => version,
            None => api_version,
        }
    }

    /// The object that the generated `new` and `default` return. `name` replaces any name in
    /// `data`. If `data` is malformed, the object holds only the error, under `ERROR_KEY`.
    pub fn new_object(
        api_version: &str,
        kind: &str,
        name: Option<String>,
        data: Value,
    ) -> DynamicObject {
        let (metadata, members) = match split_off_metadata(data) {
            Ok(parts) => parts,
            Err(error) => {
                (ObjectMeta::default(), Map::from_iter([(ERROR_KEY.into(), error.into())]))
            }
        };
        DynamicObject {
            types: Some(TypeMeta { api_version: api_version.into(), kind: kind.into() }),
            metadata: ObjectMeta { name, ..metadata },
            data: members.into(),
        }
    }

    /// Splits `data` into its `metadata` and its other members, such as `spec`, since a
    /// `DynamicObject` stores the two apart.
    fn split_off_metadata(data: Value) -> Result<(ObjectMeta, Map<String, Value>), String> {
        let mut members = match data {
            Value::Object(members) => members,
            Value::Null => Map::new(),
            _ => return Err("`new` was given data that is no map".into()),
        };
        // `DynamicObject` has a field of its own for these two members. If they also stayed in its
        // data, the JSON would have each of them twice.
        members.retain(|key, _| key != "apiVersion" && key != "kind");
        let metadata = members.remove("metadata").unwrap_or(Value::Null);
        match serde_path_to_error::deserialize::<_, Option<ObjectMeta>>(metadata) {
            Ok(metadata) => Ok((metadata.unwrap_or_default(), members)),
            // The error names only the field. serde's own message would quote the field's value,
            // which may be a secret.
            Err(error) => {
                Err(format!("`new` was given the wrong type for metadata.{}", error.path()))
            }
        }
    }

    /// Serializes `object`, or fails with the error that [`new_object`] has stored in the object.
    pub fn serialize<S: Serializer>(
        object: &DynamicObject,
        serializer: S,
    ) -> Result<S::Ok, S::Error> {
        match object.data.get(ERROR_KEY).and_then(Value::as_str) {
            Some(error) => Err(S::Error::custom(error)),
            None => object.serialize(serializer),
        }
    }
}
