//! Reads and writes objects as JSON, by the URL path of their collection.
//!
//! This way a test needs no Rust type for a resource, and can write objects that the operator's own
//! types would not allow.

use http::{Method, Request, header::CONTENT_TYPE};
use kube::Client;
use operator_core::json::to_yaml_safe;
use serde_json::{Value, json};

use crate::{Error, error::Doing, until};

const JSON: &str = "application/json";
const MERGE_PATCH: &str = "application/merge-patch+json";
const APPLY_PATCH: &str = "application/apply-patch+yaml";

/// A collection, such as `/api/v1/namespaces/default/pods`, read and written as plain JSON.
///
/// Every method fails with the server's reply if the server refuses.
#[derive(Clone)]
pub struct Objects {
    client: Client,
    path: String,
}

impl Objects {
    /// The collection at `path`.
    pub fn new(client: Client, path: impl Into<String>) -> Self {
        Self { client, path: path.into() }
    }

    /// Creates an object.
    pub async fn create(&self, object: Value) -> Result<Value, Error> {
        self.send(Method::POST, "", JSON, &object).await
    }

    /// Reads an object; `None` if there is none of that name.
    pub async fn get(&self, name: &str) -> Result<Option<Value>, Error> {
        match self.read(&format!("/{name}")).await {
            Ok(object) => Ok(Some(object)),
            Err(Error::Api(kube::Error::Api(status))) if status.code == 404 => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Reads every object.
    pub async fn list(&self) -> Result<Vec<Value>, Error> {
        let mut list = self.read("").await?;
        match list["items"].take() {
            Value::Array(items) => Ok(items),
            // An empty list may have `items: null`.
            Value::Null => Ok(Vec::new()),
            _ => Err(Error::Other(format!("cannot list {}: `items` is not a list", self.path))),
        }
    }

    /// Sends a merge patch. `name` may end in a subresource, like `web/status`.
    pub async fn patch(&self, name: &str, patch: Value) -> Result<Value, Error> {
        self.send(Method::PATCH, &format!("/{name}"), MERGE_PATCH, &patch).await
    }

    /// Creates or updates an object by server-side apply.
    pub async fn apply(&self, object: Value) -> Result<Value, Error> {
        let name = self.name_of(&object)?;
        let suffix = format!("/{name}?fieldManager=operator-testkit&force=true");
        self.send(Method::PATCH, &suffix, APPLY_PATCH, &object).await
    }

    /// Asks for an object's deletion. An object with finalizers stays until they are removed.
    pub async fn delete(&self, name: &str) -> Result<(), Error> {
        self.send(Method::DELETE, &format!("/{name}"), JSON, &json!({})).await?;
        Ok(())
    }

    /// Deletes `object` with these `DeleteOptions`, or fails with a conflict if it has changed since
    /// it was read.
    pub(crate) async fn delete_unchanged(
        &self,
        object: &Value,
        mut options: Value,
    ) -> Result<Value, Error> {
        let name = self.name_of(object)?;
        let version = &object["metadata"]["resourceVersion"];
        options["preconditions"] = json!({"resourceVersion": version});
        self.send(Method::DELETE, &format!("/{name}"), JSON, &options).await
    }

    /// Asks for the deletion of every object.
    pub async fn delete_all(&self) -> Result<(), Error> {
        self.send(Method::DELETE, "", JSON, &json!({})).await?;
        Ok(())
    }

    /// Waits up to a minute until the object exists and `holds` is true of it. The error shows the
    /// object's last state.
    pub async fn until(&self, name: &str, holds: impl Fn(&Value) -> bool) -> Result<Value, Error> {
        let check = async || match self.get(name).await {
            Ok(Some(object)) if holds(&object) => Some(object),
            _ => None,
        };
        self.wait(name, check).await
    }

    /// Waits up to a minute until there is no object of that name.
    pub async fn until_gone(&self, name: &str) -> Result<(), Error> {
        let check = async || match self.get(name).await {
            Ok(None) => Some(()),
            _ => None,
        };
        self.wait(name, check).await
    }

    /// Polls `check`. If the time runs out, the error shows the object `name` as it is then.
    async fn wait<T>(&self, name: &str, check: impl AsyncFnMut() -> Option<T>) -> Result<T, Error> {
        let timeout = match until(&format!("{}/{name}", self.path), check).await {
            Ok(found) => return Ok(found),
            Err(timeout) => timeout,
        };
        let mut last_state = self.get(name).await?.unwrap_or(Value::Null);
        if let Some(Value::Object(metadata)) = last_state.get_mut("metadata") {
            metadata.remove("managedFields");
        }
        Err(Error::Other(format!("{timeout}, which is now {last_state:#}")))
    }

    fn name_of<'a>(&self, object: &'a Value) -> Result<&'a str, Error> {
        object["metadata"]["name"].as_str().ok_or_else(|| {
            Error::Other(format!("an object for {} has no metadata.name; give it one", self.path))
        })
    }

    /// Sends a GET. `suffix` is what follows the collection's path.
    async fn read(&self, suffix: &str) -> Result<Value, Error> {
        self.request(Method::GET, suffix, JSON, Vec::new()).await
    }

    /// Sends a request that has a body. `suffix` is what follows the collection's path.
    async fn send(
        &self,
        method: Method,
        suffix: &str,
        content_type: &str,
        body: &Value,
    ) -> Result<Value, Error> {
        // The server reads the body of an apply as YAML, so write JSON that is also valid YAML.
        self.request(method, suffix, content_type, to_yaml_safe(body)).await
    }

    async fn request(
        &self,
        method: Method,
        suffix: &str,
        content_type: &str,
        body: Vec<u8>,
    ) -> Result<Value, Error> {
        let request = Request::builder()
            .method(method)
            .uri(format!("{}{suffix}", self.path))
            .header(CONTENT_TYPE, content_type)
            .body(body)
            .doing("make the request")?;
        Ok(self.client.request(request).await?)
    }
}
