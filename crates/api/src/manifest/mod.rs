//! The reader of users' YAML and JSON, whether from files or from ConfigMaps.
//!
//! Errors say where the problem is and never quote a value that could be a secret.

mod expansion;
mod syntax;

pub use syntax::decode_text;
#[cfg(test)]
mod tests;

use std::{
    fmt, fs,
    io::{self, Read},
    path::{Path, PathBuf},
};

use serde::de::DeserializeOwned;
use serde_json::Value;
use walkdir::{DirEntry, WalkDir};

pub use self::expansion::{count_json_values, weight, yaml_budget};

/// The most bytes that one file may have.
pub const MAX_BYTES: usize = 32 << 20;
/// The deepest nesting of mappings and lists.
pub const MAX_DEPTH: usize = 64;
/// The most documents in one file.
pub const MAX_DOCUMENTS: usize = 50_000;
/// The most keys, values and brackets that the aliases of one document may expand to.
pub const MAX_ALIAS_EXPANSION: usize = 100_000;
/// The memory that the objects of several files may take beyond [`WEIGHT_PER_BYTE`].
const MAX_ALIASED_WEIGHT: usize = 64 << 20;
/// More than any text without aliases comes to.
const WEIGHT_PER_BYTE: usize = 200;

/// What is wrong with a user's input, and where.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{place}: {problem}")]
pub struct Error {
    pub place: String,
    pub problem: String,
}

impl Error {
    fn new(place: impl fmt::Display, problem: impl fmt::Display) -> Self {
        Self {
            place: place.to_string(),
            problem: problem.to_string(),
        }
    }
}

/// Where a document came from.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Origin {
    pub source: String,
    /// Counts from 1 and skips empty documents.
    pub document: usize,
    /// The position, from 1, within a `List`.
    pub item: Option<usize>,
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, document {}", self.source, self.document)?;
        self.item.map_or(Ok(()), |item| write!(f, ", item {item}"))
    }
}

/// One object: a mapping with `apiVersion` and `kind`.
#[derive(Clone, PartialEq)]
pub struct Document {
    pub origin: Origin,
    pub value: Value,
}

impl fmt::Debug for Document {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} in {}", self.kind(), self.origin)
    }
}

impl Document {
    pub fn api_version(&self) -> &str {
        self.text("/apiVersion").unwrap_or_default()
    }

    pub fn kind(&self) -> &str {
        self.text("/kind").unwrap_or_default()
    }

    pub fn name(&self) -> Option<&str> {
        self.text("/metadata/name")
    }

    pub fn namespace(&self) -> Option<&str> {
        self.text("/metadata/namespace")
    }

    fn text(&self, pointer: &str) -> Option<&str> {
        let text = self.value.pointer(pointer)?.as_str()?;
        (!text.is_empty()).then_some(text)
    }

    /// Converts the document to a type. An error names the field. As for an API server, a field
    /// that is null, such as a list whose items are all commented out, is one that is absent.
    pub fn decode<T: DeserializeOwned>(&self) -> Result<T, Error> {
        let mut value = self.value.clone();
        drop_nulls(&mut value);
        serde_path_to_error::deserialize(&value).map_err(|error| {
            let mut problem = without_value(&error.inner().to_string());
            if self.kind() == "Secret" && error.path().to_string().starts_with("data.") {
                problem = "must be base64; plain text belongs under stringData".to_owned();
            }
            match error.path().iter().len() {
                0 => self.error(problem),
                _ => self.error(format_args!("{}: {problem}", error.path())),
            }
        })
    }

    /// An error about this document.
    pub fn error(&self, problem: impl fmt::Display) -> Error {
        let place = match (self.kind(), self.name()) {
            ("", _) => self.origin.to_string(),
            (kind, None) => format!("{} ({})", self.origin, kind.escape_debug()),
            (kind, Some(name)) => {
                let (kind, name) = (kind.escape_debug(), name.escape_debug());
                format!("{} ({kind} {name})", self.origin)
            }
        };
        Error::new(place, problem)
    }
}

fn drop_nulls(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(drop_nulls),
        Value::Object(fields) => fields.retain(|_, field| {
            drop_nulls(field);
            !field.is_null()
        }),
        _ => {}
    }
}

/// Serde quotes the offending value: `invalid type: string "hunter2", expected u32`.
fn without_value(message: &str) -> String {
    let parts = (message.strip_prefix("invalid type: "))
        .or_else(|| message.strip_prefix("invalid value: "))
        .and_then(|rest| rest.rsplit_once(", expected "));
    let Some((found, expected)) = parts else {
        return message.to_owned();
    };
    let found = found.split(['"', '`']).next().unwrap_or_default().trim();
    match (expected, found) {
        ("a string", "boolean" | "integer" | "floating point") => {
            format!("expected a string, found {found}; put the value in quotes")
        }
        _ => format!("expected {expected}, found {found}"),
    }
}

/// Reads the objects in `bytes`. `source` is how errors refer to them.
pub fn parse(source: &str, bytes: &[u8]) -> Result<Vec<Document>, Error> {
    let values = syntax::values(bytes).map_err(|problem| Error::new(source, problem))?;
    let mut documents = Vec::with_capacity(values.len());
    for (index, value) in values.into_iter().enumerate() {
        let origin = Origin {
            source: source.to_owned(),
            document: index + 1,
            item: None,
        };
        flatten(Document { origin, value }, &mut documents)?;
    }
    Ok(documents)
}

fn flatten(mut document: Document, documents: &mut Vec<Document>) -> Result<(), Error> {
    if document.kind().is_empty() || document.api_version().is_empty() {
        return Err(document.error("not a Kubernetes object: it needs apiVersion and kind"));
    }
    let is_list = document.kind().ends_with("List");
    let items = match document.value.get_mut("items").filter(|_| is_list) {
        None => {
            documents.push(document);
            return Ok(());
        }
        Some(Value::Array(items)) => std::mem::take(items),
        Some(Value::Null) => Vec::new(),
        Some(_) => return Err(document.error("items must be a list")),
    };
    for (index, value) in items.into_iter().enumerate() {
        let origin = Origin {
            item: Some(index + 1),
            ..document.origin.clone()
        };
        flatten(Document { origin, value }, documents)?;
    }
    Ok(())
}

/// Reads the objects in a file, or in standard input if the path is `-`.
pub fn read_file(path: &Path) -> Result<Vec<Document>, Error> {
    let (source, bytes) = read_bytes(path)?;
    parse(&source, &bytes)
}

/// Like [`read_file`], for a file whose documents are not Kubernetes objects.
pub fn read_values(path: &Path) -> Result<Vec<Value>, Error> {
    let (source, bytes) = read_bytes(path)?;
    syntax::values(&bytes).map_err(|problem| Error::new(source, problem))
}

fn read_bytes(path: &Path) -> Result<(String, Vec<u8>), Error> {
    let (source, bytes) = if path == Path::new("-") {
        ("standard input".to_owned(), read_bounded(io::stdin()))
    } else {
        let bytes = fs::File::open(path).and_then(read_bounded);
        (path.display().to_string(), bytes)
    };
    let bytes = bytes.map_err(|error| unreadable(&source, &error))?;
    Ok((source, bytes))
}

/// Reads files and folders. Of a folder, the `.yaml`, `.yml` and `.json` files directly in it count.
pub fn read_paths(paths: &[PathBuf]) -> Result<Vec<Document>, Error> {
    let (mut documents, mut room) = (Vec::new(), MAX_ALIASED_WEIGHT);
    for path in paths {
        let files = match path.is_dir() {
            true => manifests_in(path).map_err(|error| unreadable(path.display(), &error))?,
            false => vec![path.clone()],
        };
        for file in files {
            let (source, bytes) = read_bytes(&file)?;
            let more = parse(&source, &bytes)?;
            let taken = more.iter().map(|document| weight(&document.value)).sum();
            let problem = "the aliases of this and earlier files expand to too much; use fewer";
            room = ((room + WEIGHT_PER_BYTE * bytes.len()).checked_sub(taken))
                .ok_or_else(|| Error::new(&source, problem))?;
            documents.extend(more);
        }
    }
    Ok(documents)
}

/// At any depth, in the order of their paths. Hidden folders, such as `.github`, are left out.
fn manifests_in(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let is_hidden_folder = |entry: &DirEntry| {
        entry.depth() > 0
            && entry.file_type().is_dir()
            && entry.file_name().as_encoded_bytes().starts_with(b".")
    };
    let entries = WalkDir::new(folder)
        .follow_links(true)
        .sort_by_file_name()
        .into_iter();
    let mut files = Vec::new();
    for entry in entries.filter_entry(|entry| !is_hidden_folder(entry)) {
        let path = entry?.into_path();
        let extension = path.extension().and_then(|extension| extension.to_str());
        if matches!(extension, Some("yaml" | "yml" | "json")) && !path.is_dir() {
            files.push(path);
        }
    }
    Ok(files)
}

/// Stops one byte past the limit, which is enough for `parse` to refuse an endless input.
fn read_bounded(reader: impl Read) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    reader.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}

fn unreadable(source: impl fmt::Display, error: &io::Error) -> Error {
    Error::new(source, format_args!("cannot be read: {error}"))
}
