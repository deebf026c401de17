//! Typed reads from a config file, with errors that name the file and the key.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, PoisonError};

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::error::{Error, Result, refuse};
use crate::limits;

/// One JSON object of a config file. A null counts as absent.
#[derive(Clone, Debug, Default)]
pub struct Section {
    /// The file, then the path of keys down to this object.
    place: String,
    values: Map<String, Value>,
    /// The keys down to this object alone, as `vision_config.`.
    path: String,
    /// The class defaults that were used anywhere in the file.
    defaulted: Arc<Mutex<BTreeSet<String>>>,
}

impl Section {
    pub fn new(file: impl std::fmt::Display, value: Value) -> Result<Self> {
        match value {
            Value::Object(values) => Ok(Self { place: format!("{file}: "), values, ..Self::default() }),
            _ => refuse!("{file} is not a JSON object. Fetch the file again."),
        }
    }

    pub fn values(&self) -> &Map<String, Value> {
        &self.values
    }

    pub fn has(&self, key: &str) -> bool {
        self.values.get(key).is_some_and(|value| !value.is_null())
    }

    pub fn invalid(&self, key: &str, problem: impl std::fmt::Display) -> Error {
        let value = self
            .values
            .get(key)
            .map_or("missing".to_owned(), |value| value.to_string().chars().take(120).collect());
        Error::Input(format!("{}{key} is {value}: {problem}.", self.place))
    }

    pub fn check(&self, holds: bool, key: &str, problem: impl std::fmt::Display) -> Result<()> {
        if holds { Ok(()) } else { Err(self.invalid(key, problem)) }
    }

    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let value = self.values.get(key).filter(|value| !value.is_null());
        value
            .map(T::deserialize)
            .transpose()
            .map_err(|cause| self.invalid(key, format_args!("{cause}. Mend that value")))
    }

    pub fn or<T: DeserializeOwned>(&self, key: &str, default: T) -> Result<T> {
        Ok(self.get(key)?.unwrap_or(default))
    }

    pub fn require<T: DeserializeOwned>(&self, key: &str) -> Result<T> {
        self.get(key)?
            .ok_or_else(|| self.invalid(key, "the config is incomplete. Add it, or fetch the file again"))
    }

    /// A width or a count: present, positive, and small enough that products cannot overflow.
    pub fn size(&self, key: &str) -> Result<usize> {
        self.size_up_to(key, limits::CONFIG_SIZE)
    }

    pub fn size_up_to(&self, key: &str, limit: usize) -> Result<usize> {
        let size = self.require(key)?;
        self.check((1..=limit).contains(&size), key, format_args!("it must be from 1 to {limit}"))?;
        Ok(size)
    }

    pub fn positive(&self, key: &str) -> Result<f64> {
        let number: f64 = self.require(key)?;
        self.check(number > 0.0 && (number as f32).is_finite(), key, "it must be a positive, finite number")?;
        Ok(number)
    }

    /// The nested object, which is empty when absent.
    pub fn section(&self, key: &str) -> Result<Self> {
        Ok(self.nested(key, self.or(key, Map::new())?))
    }

    pub(super) fn nested(&self, key: &str, values: Map<String, Value>) -> Self {
        Self {
            place: format!("{}{key}.", self.place),
            values,
            path: format!("{}{key}.", self.path),
            defaulted: self.defaulted.clone(),
        }
    }

    /// Fills the sizes that the file leaves out, as its transformers class does, and keeps them for
    /// [`Self::note_of_defaults`]. A null is not left out.
    pub fn with_class_defaults(mut self, defaults: Value) -> Self {
        for (key, value) in defaults.as_object().into_iter().flatten() {
            if !self.values.contains_key(key) {
                self.values.insert(key.clone(), value.clone());
                let mut defaulted = self.defaulted.lock().unwrap_or_else(PoisonError::into_inner);
                defaulted.insert(format!("{}{key} = {value}", self.path));
            }
        }
        self
    }

    pub fn note_of_defaults(&self) -> Option<String> {
        let defaulted = Vec::from_iter(self.defaulted.lock().unwrap_or_else(PoisonError::into_inner).clone());
        (!defaulted.is_empty()).then(|| {
            format!(
                "config.json leaves out values, so its class's defaults were used: {}",
                defaulted.join(", ")
            )
        })
    }

    /// Fills keys that are absent or null, and says nothing of it.
    pub fn with_defaults(mut self, defaults: Value) -> Self {
        for (key, value) in defaults.as_object().into_iter().flatten() {
            if !self.has(key) {
                self.values.insert(key.clone(), value.clone());
            }
        }
        self
    }

    /// `rope_parameters`, from that key or from the older `rope_theta` and `rope_scaling`.
    pub fn rope(&self) -> Result<Self> {
        let key =
            if self.section("rope_scaling")?.values.is_empty() { "rope_parameters" } else { "rope_scaling" };
        let mut rope = self.section(key)?;
        let older_type = rope.values.remove("type");
        rope = rope.with_defaults(
            serde_json::json!({"rope_type": older_type, "rope_theta": self.values.get("rope_theta")}),
        );
        // M-RoPE is the default frequencies on three axes, which `mrope_section` already says.
        if rope.values["rope_type"] == "mrope" {
            rope.values["rope_type"] = "default".into();
        }
        Ok(rope)
    }
}
