//! Backups in the age format, which the `age` program opens too.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, Read, Seek, Write},
    path::{Path, PathBuf},
    sync::Arc,
};

use age::{Decryptor, Encryptor, IdentityFile, pq, stream::StreamWriter, x25519};
use anyhow::{Context as _, Result, anyhow, ensure};
use hostel_control_plane::store::archive::{self, Backup, Record};

const MAGIC: &[u8] = b"age-encryption.org/";
const MAX_IDENTITY_FILE: u64 = 64 << 10;

/// The private keys that may open a backup.
#[derive(Clone, Default)]
pub struct Identities(Arc<Vec<Box<dyn age::Identity + Send + Sync>>>);

impl Identities {
    /// From files as `age-keygen` writes them.
    pub fn read(paths: &[PathBuf]) -> Result<Self> {
        let read = |path: &Path| {
            let mut bytes = Vec::new();
            File::open(path)?
                .take(MAX_IDENTITY_FILE)
                .read_to_end(&mut bytes)?;
            let text = encoding_rs::UTF_8.decode(&bytes).0;
            let text = Vec::from_iter(text.split(['\n', '\r']).map(str::trim)).join("\n");
            let found = IdentityFile::from_buffer(text.as_bytes())
                .ok()
                .and_then(|it| it.into_identities().ok());
            found.filter(|it| !it.is_empty()).context("it must hold a line AGE-SECRET-KEY-1..., as `age-keygen` writes it, and otherwise only comments")
        };
        let mut all = Vec::new();
        for path in paths {
            all.extend(
                read(path).with_context(|| format!("cannot use --identity {}", path.display()))?,
            );
        }
        Ok(Self(Arc::new(all)))
    }

    /// [`archive::read`], from the start of a file that may be encrypted.
    pub(crate) fn read_archive(
        &self,
        mut file: &File,
        take: impl FnMut(Vec<Record>) -> io::Result<()>,
    ) -> Result<Backup> {
        file.rewind()?;
        let mut input = BufReader::new(file);
        if !input.fill_buf()?.starts_with(MAGIC) {
            return Ok(archive::read(input, take)?);
        }
        ensure!(
            !self.0.is_empty(),
            "it is encrypted; give the file with its private key as --identity"
        );
        let opened = Decryptor::new_buffered(input)
            .and_then(|it| it.decrypt(self.0.iter().map(|it| &**it as _)));
        let opened = opened.map_err(|error| match error {
            age::DecryptError::NoMatchingKeys => {
                anyhow!("it was not encrypted to any key of --identity")
            }
            _ => anyhow!("it is damaged or incomplete: its age header cannot be read"),
        })?;
        Ok(archive::read(opened, take)?)
    }
}

/// The error does not quote the text, which may be a private key given by mistake.
#[expect(deprecated, reason = "X25519 is the kind of key that most users have")]
pub fn recipient(text: &str) -> Result<Box<dyn age::Recipient>> {
    match (
        text.trim().parse::<x25519::Recipient>(),
        text.trim().parse::<pq::Recipient>(),
    ) {
        (Ok(classic), _) => Ok(Box::new(classic)),
        (_, Ok(post_quantum)) => Ok(Box::new(post_quantum)),
        _ => Err(anyhow!(
            "a recipient is a public key age1..., as `age-keygen -y` prints it"
        )),
    }
}

/// Also encrypts to a key that exists only in the result, so that the backup can be read back
/// although no key that opens it is stored anywhere near.
#[expect(deprecated, reason = "X25519 is the kind of key that most users have")]
pub(crate) fn encrypt<W: Write>(
    output: W,
    recipients: &[String],
) -> Result<(StreamWriter<W>, Identities)> {
    let mut all = recipients
        .iter()
        .map(|it| recipient(it))
        .collect::<Result<Vec<_>>>()?;
    // age refuses to mix the two kinds, since the weaker would decide.
    let own: Box<dyn age::Identity + Send + Sync> = if recipients
        .iter()
        .any(|it| it.parse::<pq::Recipient>().is_ok())
    {
        let own = pq::Identity::generate();
        all.push(Box::new(own.to_public()));
        Box::new(own)
    } else {
        let own = x25519::Identity::generate();
        all.push(Box::new(own.to_public()));
        Box::new(own)
    };
    let writer = Encryptor::with_recipients(all.iter().map(|it| &**it))?.wrap_output(output)?;
    Ok((writer, Identities(Arc::new(vec![own]))))
}
