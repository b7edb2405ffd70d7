# SGLang's own image with the package in it. See docs/deployment.md.
ARG SGLANG_IMAGE=lmsysorg/sglang:v1.0.1
FROM ${SGLANG_IMAGE}

WORKDIR /opt/sglang-vl-fastpath
COPY pyproject.toml README.md LICENSE sglang_vl_fastpath_plugin.py ./
COPY sglang_vl_fastpath sglang_vl_fastpath

# With --no-deps, pip cannot follow torch's pins and replace the image's torch or NCCL.
RUN pip install --no-deps . wrapt cachetools

WORKDIR /sgl-workspace
ENV SGLANG_VL_FASTPATH=on,strict
# The build fails if a patch does not fit this image's SGLang. This step needs no GPU.
RUN sglang-vl-fastpath status --strict
