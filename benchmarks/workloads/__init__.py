"""Every workload, by name."""

from benchmarks.workloads import (
    areas,
    deblurring,
    deconvolution,
    inpainting,
    logic,
    pcod,
    rows,
    solves,
    spline,
    tomography,
    trees,
)

WORKLOADS = {
    name: workload
    for module in (
        spline,
        inpainting,
        areas,
        trees,
        pcod,
        deconvolution,
        tomography,
        deblurring,
        rows,
        solves,
        logic,
    )
    for name, workload in module.WORKLOADS.items()
}
