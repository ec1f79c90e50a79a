# A Vulkan driver that needs no GPU. `make test` creates it in .env/webgpu/, with requirements.txt.
name: webgpu
channels:
  - conda-forge
dependencies:
  - libvulkan-loader
  - mesa-lavapipe >=26
