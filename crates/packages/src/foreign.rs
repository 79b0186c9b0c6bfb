//! The programs of nodes whose architecture is not this machine's.

use std::path::PathBuf;

use hostel_api::{platform::ForeignPrograms, version::KubeVersion};

use crate::image::{Foreign, Image};
use crate::{Error, NodePrograms, Toolchain};

impl Toolchain {
    /// Kubernetes' programs come from its release downloads, and the others from the folder.
    pub async fn foreign_node_programs(
        &self,
        version: KubeVersion,
        ForeignPrograms { arch, folder }: &ForeignPrograms,
    ) -> Result<NodePrograms, Error> {
        let take = |name: &str| -> Result<PathBuf, Error> {
            Some(folder.join(name))
                .filter(|it| it.exists())
                .ok_or_else(|| Error::IncompleteFolder {
                    program: name.to_owned(),
                    folder: folder.clone(),
                })
        };
        for name in crate::CNI_PLUGINS.into_iter().chain([crate::bundle::AGENT]) {
            take(name)?;
        }
        let (busybox, _) = self.distributed("busybox-static", "busybox").await?;
        let foreign = Foreign { arch, busybox };
        let mut sources = vec![
            (Image::Pause, take("busybox")?),
            (Image::Busybox, take("busybox")?),
        ];
        // Only the local mode needs it. Elsewhere nodes pull CoreDNS.
        sources.extend(take("coredns").map(|it| (Image::CoreDns, it)));
        let mut images = Vec::new();
        for (image, program) in sources {
            images.push(
                image
                    .archive(&self.cache, &program, Some(foreign.clone()))
                    .await?,
            );
        }
        Ok(NodePrograms {
            containerd: take("containerd")?,
            ctr: take("ctr")?,
            shim: take("containerd-shim-runc-v2")?,
            runc: take("runc")?,
            nft: take("nft")?,
            library_dirs: vec![take("lib")?],
            cni_dir: folder.clone(),
            images,
            kubelet: Box::pin(self.released("kubelet", version, arch)).await?,
            kube_proxy: Box::pin(self.released("kube-proxy", version, arch)).await?,
            roots: Vec::new(),
        })
    }
}
