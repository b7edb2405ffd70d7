# SGLang's own image with the package in it. See docs/deployment.md.
ARG SGLANG_IMAGE=lmsysorg/sglang:v1.0.1
FROM ${SGLANG_IMAGE}

# The image keeps its own working folder. From another, Python could take SGLang's clone for the package.
COPY pyproject.toml README.md LICENSE sglang_vl_fastpath_plugin.py /opt/fastpath/
COPY sglang_vl_fastpath /opt/fastpath/sglang_vl_fastpath

# With --no-deps, pip cannot follow torch's pins and replace the image's torch or NCCL.
RUN cd /opt/fastpath && pip install --no-deps . wrapt cachetools imagecodecs av

# Docker mounts NVIDIA's video decoder only with `video`. Without it, videos are decoded on the CPU.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility,video
ENV SGLANG_VL_FASTPATH=on,strict
# The build fails if a patch does not fit this image's SGLang. This step needs no GPU.
RUN sglang-vl-fastpath status --strict
