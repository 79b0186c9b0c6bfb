//! The NUMA controller of `hostel operator`, and where its exporters get their image.

use std::{path::Path, sync::Arc};

use async_trait::async_trait;
use hostel_local::{home::Home, load_own_image};
use hostel_numa::Error;
use hostel_packages::HostelImage;
use hostel_reconcile::{Connection, Guests};

pub enum Image {
    /// The operator's own, in a registry.
    Named(String),
    /// Assembled from the running binary when a cluster first needs it.
    Local(Home),
}

pub async fn serve_hosted(management: Connection, guests: Guests, image: Image) {
    let image_for = move |namespace: &str| -> Arc<dyn hostel_numa::Image> {
        match &image {
            Image::Named(name) => Arc::new(name.clone()),
            Image::Local(home) => Arc::new(Assembled {
                home: home.clone(),
                namespace: namespace.to_owned(),
            }),
        }
    };
    hostel_numa::run(management, guests, image_for).await;
}

struct Assembled {
    home: Home,
    namespace: String,
}

#[async_trait]
impl hostel_numa::Image for Assembled {
    async fn provide(&self) -> Result<String, Error> {
        // It stays this build when the file is replaced. Not `self`, since the loader is asked about it.
        let running = format!("/proc/{}/exe", std::process::id());
        let image = HostelImage::of(Path::new(&running))
            .map_err(|error| Error::Image(error.to_string()))?;
        let loaded = load_own_image(&self.home, &self.namespace, &image).await;
        loaded.map_err(|error| Error::Image(error.to_string()))?;
        Ok(image.name().to_owned())
    }

    fn pull_policy(&self) -> Option<&'static str> {
        Some("Never")
    }
}
